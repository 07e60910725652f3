// A what-if holds the edges that the user has switched off, and the feature values that they have
// edited. It is only ever sent as `assuming`, so the console never changes the graph.

export function sameType(edgeType, spec) {
  return (
    edgeType[0] === spec.source && edgeType[1] === spec.relation && edgeType[2] === spec.target
  );
}

/** Return a text that identifies a node among those of every type. */
export function nodeName(type, id) {
  return JSON.stringify([type, String(id)]);
}

export function endsOf(edge) {
  return [nodeName(edge.edge_type[0], edge.source), nodeName(edge.edge_type[2], edge.target)];
}

export class WhatIf {
  constructor(description, onChange) {
    this.edgeTypes = description.edge_types;
    this.onChange = onChange;
    // If this is true, an edge is switched off together with its way back.
    this.undirected = true;
    this.edgesOff = new Map();
    this.rows = new Map();
  }

  get size() {
    return this.edgesOff.size + this.rows.size;
  }

  specOf(edge) {
    return this.edgeTypes.find((spec) => sameType(edge.edge_type, spec));
  }

  /** Return a text that is equal for edges that go together. Parallel edges with no key do. */
  nameOf(edge) {
    const key = edge.key == null ? null : String(edge.key);
    const [source, target] = endsOf(edge);
    const forth = JSON.stringify([source, target, edge.edge_type[1], key]);
    const back = JSON.stringify([
      target,
      source,
      (this.specOf(edge).reverse ?? edge.edge_type)[1],
      key,
    ]);
    return this.undirected && back < forth ? back : forth;
  }

  canSwitch(edge) {
    return this.specOf(edge).accepts.includes("remove_edges");
  }

  isOff(edge) {
    return this.edgesOff.has(this.nameOf(edge));
  }

  toggle(edge) {
    if (!this.edgesOff.delete(this.nameOf(edge))) this.edgesOff.set(this.nameOf(edge), edge);
    this.onChange();
  }

  /** Give a node's attribute a new row, or its stored row again if `row` is null. */
  setRow(type, id, attribute, row) {
    const name = JSON.stringify([nodeName(type, id), attribute]);
    if (row === null) this.rows.delete(name);
    else this.rows.set(name, { node_type: type, ids: [id], attributes: { [attribute]: [row] } });
    this.onChange();
  }

  clear() {
    this.edgesOff.clear();
    this.rows.clear();
    this.onChange();
  }

  change() {
    // The rows came from the server, so `from_log` keeps it from transforming them a second time.
    const edits = [...this.rows.values()].map((step) => ({
      set_features: { ...step, from_log: true },
    }));
    return {
      steps: [...edits, ...[...this.edgesOff.values()].map((edge) => this.removalOf(edge))],
    };
  }

  removalOf(edge) {
    const spec = this.specOf(edge);
    const mayGoBack = Boolean(spec.reverse) || spec.source === spec.target;
    const step = {
      edge_type: edge.edge_type,
      undirected: this.undirected && mayGoBack,
      missing_ok: true,
    };
    if (edge.key != null) return { remove_edges_by_key: { ...step, keys: [edge.key] } };
    return { remove_edges: { ...step, sources: [edge.source], targets: [edge.target] } };
  }
}
