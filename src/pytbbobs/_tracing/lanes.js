// Sorts a trace's spans into lanes, and works out what each pixel of a lane shows.
"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const MOST_ROWS = 6; // for one node's overlapping spans

function unpack(text, Type) {
  const binary = atob(text), bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  return new Type(bytes.buffer);
}

const spans = Object.entries(data.spans).flatMap(([kind, packed]) => {
  const [start, end] = [packed.start, packed.end].map(text => unpack(text, Float64Array));
  const [node, thread, arena, cpu] = [packed.node, packed.thread, packed.arena, packed.cpu]
    .map(text => unpack(text, Int32Array));
  return Array.from(start, (_, i) => ({
    kind, start: start[i], end: end[i], node: node[i], thread: thread[i], arena: arena[i], cpu: cpu[i],
  }));
}).sort((a, b) => a.start - b.start || b.end - a.end);

const arenaCpus = new Map(Object.entries(data.arenas).map(([id, [, cpus]]) => [+id, new Set(cpus)]));
const isStray = span => span.cpu >= 0 && arenaCpus.get(span.arena)?.has(span.cpu) === false;
const isOnThread = span => span.kind === "calls" || (span.kind === "running" && span.thread !== 0);
const threadName = thread => data.threads[thread] ?? `thread ${thread}`;
const arenaName = arena => arena ? data.arenas[arena]?.[0] ?? `arena ${arena}` : "no arena";

const groupings = {
  thread: () => "",
  arena: span => arenaName(span.arena),
  numa: span => span.cpu in data.numaNodes ? `NUMA node ${data.numaNodes[span.cpu]}` : "node unknown",
};

function getOrAdd(map, key, make) {
  if (!map.has(key)) map.set(key, make());
  return map.get(key);
}

// Cuts nested spans into pieces that do not overlap. The innermost gets the time.
function flatten(sorted) {
  const pieces = [], open = [];
  let time = 0;
  const advance = until => {
    while (open.length && time < until) {
      const span = open.at(-1), end = Math.min(span.end, until);
      if (end > time) pieces.push({start: time, end, span});
      time = Math.max(time, end);
      if (span.end <= until) open.pop();
    }
    time = until;
  };
  for (const span of sorted) {
    advance(span.start);
    open.push(span);
  }
  advance(Infinity);
  return pieces;
}

function threadLanes(grouping) {
  const groups = new Map();
  for (const span of spans.filter(isOnThread))
    getOrAdd(getOrAdd(groups, groupings[grouping](span), () => new Map()), span.thread, Array).push(span);
  const names = [...groups.keys()].sort((a, b) => a.localeCompare(b, "en", {numeric: true}));
  return names.flatMap(heading => [
    ...(heading ? [{heading}] : []),
    ...[...groups.get(heading)].map(([thread, own]) => ({name: threadName(thread), thread, pieces: flatten(own)})),
  ]);
}

const otherLanes = (() => {
  const what = {handed_over: "awaited", running: "awaited", consumer: "the consumer", no_room: "waits for room"};
  const rowsByName = new Map();
  for (const span of spans.filter(span => !isOnThread(span))) {
    const rows = getOrAdd(rowsByName, `${data.nodes[span.node]}: ${what[span.kind]}`, Array);
    let row = rows.find(row => row.at(-1).end <= span.start);
    if (!row) rows.length < MOST_ROWS ? rows.push(row = []) : row = rows.at(-1);
    row.push(span);
  }
  const lanes = [...rowsByName].slice(0, 50).flatMap(([name, rows]) => rows.map(row => ({name, pieces: flatten(row)})));
  return lanes.length ? [{heading: "Outside the arena's threads"}, ...lanes] : [];
})();

function firstEndingAfter(pieces, time) {
  let low = 0, high = pieces.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (pieces[middle].end > time) high = middle;
    else low = middle + 1;
  }
  return low;
}

// For each pixel: the node that took most of its time, or -1, and the share of it that was busy.
function pixelsOf(pieces, from, to, width, isShown) {
  const nodes = new Int32Array(width).fill(-1), busy = new Float32Array(width), strays = new Uint8Array(width);
  const scale = width / (to - from), times = new Float64Array(data.nodes.length), touched = [];
  let pixel = -1;
  const settle = () => {
    for (const node of touched) {
      if (nodes[pixel] < 0 || times[node] > times[nodes[pixel]]) nodes[pixel] = node;
      busy[pixel] += times[node];
    }
    for (const node of touched.splice(0)) times[node] = 0;
  };
  for (let i = firstEndingAfter(pieces, from); i < pieces.length && pieces[i].start < to; i++) {
    const {start, end, span} = pieces[i];
    if (!isShown[span.node]) continue;
    const left = Math.max(0, (start - from) * scale), right = Math.min(width, (end - from) * scale);
    for (let x = Math.floor(left); x < right; x++) {
      if (x !== pixel) settle();
      pixel = x;
      if (!times[span.node]) touched.push(span.node);
      times[span.node] += Math.min(right, x + 1) - Math.max(left, x) || 1e-9;
      strays[x] |= span.stray ??= isStray(span);
    }
  }
  settle();
  return {nodes, busy, strays};
}
