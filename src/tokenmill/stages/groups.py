"""Find each document's group, such as its site or its book. No group is in two splits."""

import numpy as np
import xxhash

from tokenmill.schemas.batch import TextBatch
from tokenmill.schemas.ids import id_text
from tokenmill.schemas.source import Source
from tokenmill.stages.stage import Stage


class FindGroups(Stage, frozen=True, kw_only=True):
    group_fields: dict[str, str]
    """For each source that has groups, the field that names them. A name means the same group in every source."""

    def columns(self, source: Source) -> tuple[str, ...]:
        return (self.group_fields[source.name],) if source.name in self.group_fields else ()

    def apply(self, batch: TextBatch) -> TextBatch:
        if not (field := self.group_fields.get(batch.origin.source)):
            return batch
        names = map(id_text, batch.columns[field])
        hashes = (xxhash.xxh3_64_intdigest(name.encode()) | 1 if name else 0 for name in names)
        return batch.replace(groups=np.fromiter(hashes, np.uint64, len(batch.texts)))
