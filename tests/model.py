"""The format's rules in plain Python, sharing no code with tokenmill, for tests to compare it with."""

import xxhash

SPLIT, SAMPLE, SHUFFLE = 1, 2, 3
_64 = 2**64 - 1


def mix(state, value):
    z = ((state ^ value) + 0x9E3779B97F4A7C15) & _64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _64
    z = (z ^ z >> 27) * 0x94D049BB133111EB & _64
    return z ^ z >> 31


def key(text, purpose, seed=0):
    digest = xxhash.xxh3_128_intdigest(text.encode())
    return mix(mix(mix(mix(0, purpose), seed), digest >> 64), digest & _64)


def by_split_key(texts, seed=0):
    return sorted({text for text in texts if text.strip()}, key=lambda text: key(text, SPLIT, seed))


def shuffled(texts, seed):
    return [text for _, text in sorted(enumerate(texts), key=lambda item: mix(key(item[1], SHUFFLE, seed), item[0]))]


def tokens(text):
    """With the `bytes` tokenizer and a BOS."""
    return len(text.encode()) + 1


def within_budget(texts, budget, seed=0):
    kept = set()
    for index in sorted(range(len(texts)), key=lambda index: key(texts[index], SAMPLE, seed)):
        budget -= tokens(texts[index])
        if budget < 0:
            break
        kept.add(index)
    return [texts[index] for index in sorted(kept)]


def shards(texts, shard_tokens):
    found, before = {}, 0
    for text in texts:
        found.setdefault(before // shard_tokens, []).append(text)
        before += tokens(text)
    return list(found.values())


def held_out(rows, docs=None):
    """The texts that a quota of `docs`, or the default one, takes of these (text, id) rows, in key order."""

    def leaving(texts):
        ids = {identity for text, identity in rows if text in texts and identity is not None}
        return sum(text in texts or identity in ids for text, identity in rows) - len(texts)

    ordered, taken, passed = by_split_key(text for text, _ in rows), set(), []
    wanted = docs or min(-(-len(rows) // 100), len(ordered) - 1)
    for text in ordered:
        if len(taken) < wanted:
            fits = leaving({text}) <= 100 and leaving({*taken, text}) <= max(100, len(rows) / 20)
            taken.add(text) if fits else passed.append(text)
    if docs:
        taken.update(sorted(passed, key=lambda text: leaving({text}))[: docs - len(taken)])
    return [text for text in ordered if text in taken]
