"""Reading a serialized `jax.export` without its pytrees, whose classes only the author's own process knows."""

from dataclasses import dataclass

from jax.export import Exported

from lowering.jax_internals import deserialize_exported, export_schema


@dataclass(frozen=True)
class _FlatTree:
    """A tuple of so many leaves, or one leaf, as the schema's reader would show it."""

    leaves: int | None = None

    def Kind(self) -> int:
        return int(export_schema.PyTreeDefKind.leaf if self.leaves is None else export_schema.PyTreeDefKind.tuple)

    def ChildrenLength(self) -> int:
        return self.leaves or 0

    def Children(self, position: int) -> "_FlatTree":
        return _FlatTree()


class _FlatExport(export_schema.Exported):
    def InTree(self) -> _FlatTree:
        return _FlatTree(self.InAvalsIdxsLength() or self.InAvalsLength())  # type: ignore[no-untyped-call]

    def OutTree(self) -> _FlatTree:
        return _FlatTree(self.OutAvalsIdxsLength() or self.OutAvalsLength())  # type: ignore[no-untyped-call]


def deserialize(data: bytes) -> Exported:
    """Everything but `in_tree` and `out_tree` is as `jax.export.deserialize` gives it."""
    table = _FlatExport()
    table.Init(data, int.from_bytes(data[:4], "little"))  # type: ignore[no-untyped-call]
    return deserialize_exported(table)
