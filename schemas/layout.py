"""What a table says about one of its files, beyond what the file itself holds."""

import msgspec

PartitionValue = str | int | float | bool | None


class TableColumn(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A column of a Delta table, or a field of a struct in one."""

    name: str
    stored_as: str | int
    """The column's name in the table's Parquet files or, as a number, its field id there."""
    children: "tuple[TableColumn, ...]" = ()
    """The fields of the struct that the column holds, also where that lies inside lists or a map's values."""


class Layout(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The fields that a file's rows get from the table or the folders that it lies in."""

    partition: tuple[tuple[str, PartitionValue], ...] = ()
    """The name and value of each field that all rows share, as the folder `lang=en/` gives one."""
    columns: tuple[TableColumn, ...] = ()
    """The columns that the file's Delta table has now. Empty for any other file."""
    maps_columns: bool = False
    """Whether that table can rename and drop columns without writing its files again."""
