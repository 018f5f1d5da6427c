// Draws the lanes on a canvas, and answers the pointer, the keys and the search box.
const [canvas, pointed, find, grouping, legend] =
  ["timeline", "pointed", "find", "grouping", "legend"].map(id => document.getElementById(id));
const context = canvas.getContext("2d");
const ROW = 24, AXIS = 22, MOST_IN_LEGEND = 300;

// Neighbours in the table are far apart in hue, and every eighth has another lightness. Red is
// left for faults.
const colours = data.nodes.map((_, i) => `hsl(${30 + (182 + 107 * i) % 280.5} 62% ${[50, 68, 38][(i >> 3) % 3]}%)`);
const lanesBy = {};
let lanes, from = data.recorded?.[0] ?? 0, to = data.duration || 1, isShown = data.nodes.map(() => true);
let chosenLane = -1, chosenPiece = null, dragFrom = null, dragTo = null;

const labelWidth = () => Math.min(190, Math.round(canvas.clientWidth * 0.3));
const plotWidth = () => Math.max(1, canvas.clientWidth - labelWidth());
const xOf = time => labelWidth() + (time - from) / (to - from) * plotWidth();
const timeAt = x => from + (x - labelWidth()) / plotWidth() * (to - from);
const themed = name => getComputedStyle(document.documentElement).getPropertyValue(name);

function duration(time) {
  const [unit, size] = time >= 1e9 ? ["s", 1e9] : time >= 1e6 ? ["ms", 1e6] : ["us", 1e3];
  return `${+(time / size).toPrecision(3)} ${unit}`;
}

function fill(colour, ...box) {
  context.fillStyle = colour;
  context.fillRect(...box);
}

function write(text, x, y, room, colour) {
  let shown = text.slice(0, 80);
  while (shown.length > 1 && context.measureText(shown).width > room) shown = shown.slice(0, -2) + "…";
  context.fillStyle = colour;
  context.fillText(shown, x, y);
}

function drawAxis(height) {
  const rough = (to - from) / plotWidth() * 100, power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find(factor => power * factor >= rough);
  const digits = Math.max(0, 6 - Math.floor(Math.log10(step)));
  for (let time = Math.ceil(from / step) * step; time < to; time += step) {
    fill(themed("--line"), Math.round(xOf(time)), 4, 1, height);
    write(`${(time / 1e6).toFixed(digits)} ms`, xOf(time) + 3, 10, 100, themed("--faint"));
  }
}

function drawLane(lane, top, theme) {
  const left = labelWidth();
  write(lane.name, 8, top + ROW / 2, left - 12, theme.text);
  fill(theme.lane, left, top + 2, plotWidth(), ROW - 6);
  const {nodes, busy, strays} = pixelsOf(lane.pieces, from, to, plotWidth(), isShown);
  const heights = busy.map(share => Math.round((ROW - 6) * Math.max(0.4, Math.min(1, share))));
  for (let x = 0, next; x < nodes.length; x = next) {
    for (next = x + 1; nodes[next] === nodes[x] && heights[next] === heights[x] && strays[next] === strays[x];) next++;
    if (nodes[x] >= 0) fill(colours[nodes[x]], left + x, top + ROW - 4 - heights[x], next - x, heights[x]);
    if (strays[x]) fill(theme.bad, left + x, top + ROW - 4, next - x, 3);
  }
  const wide = 5 * (to - from) / plotWidth();
  for (let i = firstEndingAfter(lane.pieces, from); i < lane.pieces.length && lane.pieces[i].start < to; i++) {
    const {start, end, span} = lane.pieces[i];
    if (end - start < wide || !isShown[span.node]) continue;
    const x = Math.max(left, xOf(start)), room = Math.min(xOf(end), canvas.clientWidth) - x;
    if (start > from) fill(theme.page, Math.round(x), top + 2, 1, ROW - 6);
    if (room > 40) write(data.nodes[span.node], x + 4, top + ROW / 2 - 1, room - 8, (span.node >> 3) % 3 === 2 ? "#fff" : "#000");
  }
}

function drawMarks(theme) {
  const tops = new Map(), drawn = new Set();
  lanes.forEach((lane, i) => lane.thread && !tops.has(lane.thread) && tops.set(lane.thread, AXIS + i * ROW));
  for (const [thread, start, end] of data.gilWaits) {
    const x = Math.max(labelWidth(), xOf(start));
    if (end > from && start < to && tops.has(thread)) fill(theme.faint, x, tops.get(thread) + ROW - 3, xOf(end) - x, 2);
  }
  context.fillStyle = theme.bad;
  for (const [, thread, time, node] of data.marks) {
    const x = Math.round(xOf(time)), top = tops.get(thread) ?? AXIS - 6;
    if (time < from || time > to || !isShown[node] || drawn.size === drawn.add(top * 1e4 + x).size) continue;
    context.fill(new Path2D(`M${x - 4} ${top}h8l-4 7z`));
  }
}

function drawUnrecorded(height, theme) {
  const [first, last] = data.recorded ?? [0, data.duration];
  for (const [start, end, edge] of [[0, first, first], [last, data.duration, last]]) {
    if (end <= Math.max(start, from) || start >= to) continue;
    const left = Math.max(labelWidth(), xOf(start)), right = Math.min(canvas.clientWidth, xOf(end));
    fill("#8885", left, AXIS, right - left, height);
    if (edge >= from && edge <= to) fill(theme.bad, Math.min(Math.round(xOf(edge)), canvas.clientWidth - 2), 0, 2, height);
    write(edge === last ? "recording stopped" : "not kept", left + 6, AXIS + ROW / 2, right - left - 8, theme.text);
  }
}

function draw() {
  const height = AXIS + ROW * lanes.length, ratio = Math.min(devicePixelRatio, 16000 / height);
  const theme = Object.fromEntries(["text", "faint", "page", "lane", "bad"].map(name => [name, themed(`--${name}`)]));
  canvas.style.height = `${height}px`;
  [canvas.width, canvas.height] = [canvas.clientWidth * ratio, height * ratio];
  context.scale(ratio, ratio);
  context.textBaseline = "middle";
  context.font = "12px system-ui, sans-serif";
  drawAxis(height);
  lanes.forEach((lane, i) => {
    const top = AXIS + i * ROW;
    context.font = `${lane.heading ? "bold " : ""}12px system-ui, sans-serif`;
    if (lane.heading) write(lane.heading, 0, top + ROW / 2 + 2, canvas.clientWidth, theme.text);
    else drawLane(lane, top, theme);
    if (i === chosenLane) fill(theme.text, 0, top + 2, 3, ROW - 6);
  });
  drawMarks(theme);
  drawUnrecorded(height, theme);
  if (chosenPiece) {
    const x = Math.max(labelWidth(), xOf(chosenPiece.start));
    context.strokeStyle = theme.text;
    context.strokeRect(x, AXIS + chosenLane * ROW + 1.5, Math.max(1, xOf(chosenPiece.end) - x), ROW - 5);
  }
  if (dragTo !== null) fill("#3b82d844", dragFrom, 0, dragTo - dragFrom, height);
}

function show(start, length) {
  const whole = data.duration || 1, shown = Math.min(whole, Math.max(length, 100));
  from = Math.max(0, Math.min(start, whole - shown));
  to = from + shown;
  draw();
}

const zoom = (factor, centre) => show(centre - (centre - from) * factor, (to - from) * factor);

function describe(span) {
  if (!span) return "";
  const what = {running: " and still running", no_room: " waiting for room", consumer: " in the consumer's loop"};
  const parts = [`${data.nodes[span.node]}: ${duration(span.end - span.start)}${what[span.kind] ?? ""}`];
  if (span.thread) parts.push(`on ${threadName(span.thread)}`);
  if (span.cpu >= 0) parts.push(`CPU ${span.cpu}`, groupings.numa(span));
  if (span.arena) parts.push(`in ${arenaName(span.arena)}${isStray(span) ? ", outside its CPUs" : ""}`);
  return parts.join(", ");
}

// The longest of those under the pointer, as the colour there is that of the costliest.
function spanAt(x, y) {
  const pieces = lanes[Math.floor((y - AXIS) / ROW)]?.pieces ?? [];
  let found = null;
  for (let i = firstEndingAfter(pieces, timeAt(x)); i < pieces.length && pieces[i].start < timeAt(x + 1); i++)
    if (isShown[pieces[i].span.node] && (!found || pieces[i].end - pieces[i].start > found.end - found.start)) found = pieces[i];
  return x >= labelWidth() ? found?.span : null;
}

function chooseLane(step) {
  for (let i = chosenLane + step; lanes[i]; i += step) {
    if (lanes[i].heading) continue;
    [chosenLane, chosenPiece, pointed.textContent] = [i, null, lanes[i].name];
    return draw();
  }
}

function chooseCall(step) {
  if (chosenLane < 0) chooseLane(1);
  const pieces = lanes[chosenLane]?.pieces ?? [];
  let i = chosenPiece ? firstEndingAfter(pieces, chosenPiece.start) + step : firstEndingAfter(pieces, from);
  while (pieces[i] && !isShown[pieces[i].span.node]) i += step;
  if (!pieces[i]) return;
  chosenPiece = pieces[i];
  pointed.textContent = describe(chosenPiece.span);
  show(chosenPiece.end < from || chosenPiece.start > to ? chosenPiece.start - (to - from) / 2 : from, to - from);
}

const centre = () => chosenPiece ? Math.min(to, Math.max(from, chosenPiece.start)) : (from + to) / 2;
const keys = {
  "+": () => zoom(0.5, centre()), "=": () => keys["+"](), "-": () => zoom(2, centre()), 0: () => show(0, Infinity),
  ArrowLeft: () => show(from - (to - from) / 5, to - from), ArrowRight: () => show(from + (to - from) / 5, to - from),
  ArrowUp: () => chooseLane(-1), ArrowDown: () => chooseLane(1), n: () => chooseCall(1), p: () => chooseCall(-1),
};
canvas.onkeydown = event => {
  if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  keys[event.key]();
};
canvas.onpointerdown = event => { dragFrom = Math.max(labelWidth(), event.offsetX); };
canvas.onpointermove = event => {
  pointed.textContent = describe(spanAt(event.offsetX, event.offsetY));
  if (dragFrom === null) return;
  dragTo = Math.max(labelWidth(), event.offsetX);
  draw();
};
canvas.onpointerup = canvas.onpointerleave = () => {
  const [start, end] = [dragFrom, dragTo ?? dragFrom].sort((a, b) => a - b), dragged = dragTo !== null;
  dragFrom = dragTo = null;
  if (end - start > 4) show(timeAt(start), timeAt(end) - timeAt(start));
  else if (dragged) draw();
};
canvas.ondblclick = keys[0];
canvas.addEventListener("wheel", event => {
  if (!event.ctrlKey) return;
  event.preventDefault();
  zoom(event.deltaY > 0 ? 1.5 : 1 / 1.5, timeAt(event.offsetX));
}, {passive: false});

legend.append(...data.nodes.slice(0, MOST_IN_LEGEND).map((name, i) =>
  Object.assign(document.createElement("button"), {className: `n${i}`, textContent: name})));
const named = [...document.querySelectorAll("#legend button, tr[class], svg .node")]
  .map(element => [element, Number([...element.classList].find(name => /^n\d+$/.test(name))?.slice(1))]);

function showOnly(matches) {
  isShown = data.nodes.map(matches);
  for (const [element, node] of named) element.classList.toggle("dimmed", Boolean(find.value) && !isShown[node]);
  draw();
}
find.oninput = () => showOnly(name => name.toLowerCase().includes(find.value.toLowerCase()));
for (const [element, node] of named.filter(([, node]) => node >= 0)) {
  element.style.setProperty("--colour", colours[node]);
  element.onclick = () => {
    find.value = find.value === data.nodes[node] ? "" : data.nodes[node];
    showOnly((_, other) => !find.value || other === node);
  };
}

grouping.onchange = () => {
  lanes = lanesBy[grouping.value] ??= [...threadLanes(grouping.value), ...otherLanes];
  [chosenLane, chosenPiece] = [-1, null];
  draw();
};
grouping.onchange();
addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").onchange = draw;
for (const limit of document.querySelectorAll("svg .limit")) {
  const frame = limit.closest(".scrolls"), [inner, outer] = [limit, frame].map(each => each.getBoundingClientRect());
  frame.scrollBy(inner.x - outer.x - outer.width / 2, inner.y - outer.y - outer.height / 2);
}
