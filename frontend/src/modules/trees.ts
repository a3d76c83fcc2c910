// The ways of arranging the modules as a tree.
import type { Modules, Row } from "../data/generated";
import { buildTree, type Entry, type Tree } from "../widgets/tree";

const entry = (row: Row, parent: string | null, name = row.name): Entry<Row> => ({
  id: row.id,
  name,
  parent,
  item: row,
});

export function groupsByMember(groups: Row[]): Map<string, Row> {
  return new Map(groups.flatMap((group) => group.members!.map((path) => [path, group])));
}

export function withFolds(rows: Row[], folds: Row[]): Row[] {
  const foldOf = groupsByMember(folds);
  return [...new Set(rows.map((row) => foldOf.get(row.id) ?? row))];
}

/** The model's own tree, with each of `folds` in place of its members. */
export function byPath(rows: Row[], folds: Row[] = []): Tree<Row> {
  const foldOf = groupsByMember(folds);
  return buildTree(
    withFolds(rows, folds).map((row) => entry(row, foldOf.get(row.parent ?? "")?.id ?? row.parent)),
  );
}

export function byClass({ rows, classes }: Modules): Tree<Row> {
  const classOf = groupsByMember(classes);
  return buildTree([
    ...classes.map((row) => entry(row, null)),
    ...rows.map((row) => entry(row, classOf.get(row.id)?.id ?? null, row.id)),
  ]);
}
