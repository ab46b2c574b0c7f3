"""Views of a loader's rows, and what they should hold."""

import numpy as np


def stream(dataset, source=None):
    """Each token as (id, bytes, text mask, loss mask, index in its document), worked out document by document."""
    eos = dataset.manifest.recipe["eos"]
    return [
        (int(token), int(size), bool(text), bool(text) or at == 0 or (eos and at == len(document.tokens) - 1), at)
        for document in dataset["train"]
        if source in (None, document.source)
        for at, (token, size, text) in enumerate(
            zip(document.tokens, document.byte_lengths, document.text_mask, strict=True)
        )
    ]


def rows_of(batches):
    """Rows by their place in the shared order, each a dict of lists without its padding."""
    found = {}
    for batch in batches:
        for index, place in enumerate(batch.rows.tolist()):
            real = batch.segment_ids[index] > 0
            assert not (batch.loss_mask | batch.text_mask | (batch.label_bytes > 0))[index][~real].any()
            assert real.any() == (place >= 0) and place not in found
            if place >= 0:
                fields = ((name, values) for name, values in batch._asdict().items() if np.ndim(values) == 2)
                found[place] = {name: values[index][real].tolist() for name, values in fields}
    return [found[place] for place in sorted(found)]


def labels_of(rows):
    names = ("labels", "label_bytes", "text_mask", "loss_mask")
    return [label for row in rows for label in zip(*(row[name] for name in names), strict=True)]


def assert_traced(loader, batch):
    """Each row is exactly the parts of documents that the loader says it is."""
    for line, traced in enumerate(loader.documents(batch)):
        segments = [number for number, each in enumerate(traced, 1) for _ in range(each.start, each.stop)]
        assert batch.segment_ids[line].tolist() == segments + [0] * (batch.inputs.shape[1] - len(segments))
        for each in traced:
            document = loader.datasets[each.dataset or ""]["train"][each.index]
            names = ("source", "file", "row", "id", "hash")
            assert [getattr(each, name) for name in names] == [getattr(document, name) for name in names]
            # A packed piece starts from a BOS in place of its first token.
            tokens = document.tokens[each.offset + 1 : each.offset + each.stop - each.start]
            assert batch.inputs[line, each.start + 1 : each.stop].tolist() == tokens.tolist()
            if batch.source_ids is not None:
                source = f"{each.dataset}/{each.source}" if each.dataset else each.source
                assert set(batch.source_ids[line, each.start : each.stop]) == {loader.sources.index(source)}
