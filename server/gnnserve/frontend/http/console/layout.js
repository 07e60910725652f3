// This module places a node's neighbourhood on rings, with the node itself in the middle.

import { endsOf } from "./whatif.js";

/**
 * Return the nodes to draw, by name. Each has its `type` and `id`, the `ring` that it lies on, and
 * an `angle`. The ends of the `strong` edges are all kept, and other neighbours fill the first ring
 * up to `maxNeighbours`.
 */
export function placeNodes(centre, strong, own, maxNeighbours) {
  const nodes = new Map([[centre.name, { ...centre, ring: 0, children: [] }]]);
  const add = (edge, end, parent) => {
    const name = endsOf(edge)[end];
    const node = {
      name,
      type: edge.edge_type[2 * end],
      id: end ? edge.target : edge.source,
      children: [],
    };
    node.ring = Math.min(parent.ring + 1, 2);
    nodes.set(name, node);
    parent.children.push(node);
    return node;
  };
  /** Add each edge's other end, if exactly one of its ends has a place and `mayAdd` agrees. */
  const grow = (edges, mayAdd = () => true) => {
    for (const edge of edges) {
      const [source, target] = endsOf(edge).map((name) => nodes.get(name));
      const end = source ? 1 : 0;
      if (Boolean(source) !== Boolean(target) && mayAdd(endsOf(edge)[end]))
        add(edge, end, source ?? target);
    }
  };

  const strongEnds = new Set(strong.flatMap(endsOf));
  const middle = nodes.get(centre.name);
  grow(own, (name) => strongEnds.has(name));
  grow(own, () => middle.children.length < maxNeighbours);
  // A strong edge may hang on another strong edge, so the edges are gone through several times.
  strong.forEach(() => grow(strong));
  // An edge that no drawn path leads to still shows, on the outer ring.
  for (const edge of strong) {
    if (!endsOf(edge).some((name) => nodes.has(name))) add(edge, 1, middle).ring = 2;
    grow([edge]);
  }

  const descendants = (node) => node.children.flatMap((child) => [child, ...descendants(child)]);
  const widthOf = (node) => Math.max(descendants(node).length, 1);
  const step = (2 * Math.PI) / middle.children.reduce((sum, child) => sum + widthOf(child), 0);
  let start = -Math.PI / 2 + step / 4;
  for (const child of middle.children) {
    child.angle = start + (step * widthOf(child)) / 2;
    descendants(child).forEach((node, place) => (node.angle = start + step * (place + 0.5)));
    start += step * widthOf(child);
  }
  return nodes;
}
