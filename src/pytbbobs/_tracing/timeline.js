// Plotly gets only the spans in view, merged to the width of a pixel, so that a million stay quick.
const data = JSON.parse(document.getElementById("data").textContent);
const plot = document.getElementById("timeline");
const colours = ["#3b76b8", "#e8892b", "#3f9d5b", "#9068be", "#2aa7b0", "#c9579b", "#8c6d46",
                 "#a8ad2f", "#5a5fd0", "#e0b400", "#7f8790"];
const shades = ["#dde6f1", "#e3efdc", "#f3e8d6", "#e9e0f1", "#dcefef"];

function unpack(text) {
  const binary = atob(text), bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  return new Float64Array(bytes.buffer);
}

const used = {arena: 0, call: 0, gil: 0};
for (const series of data.series) {
  series.lanes = Object.entries(series.lanes).map(([lane, text]) => [Number(lane), unpack(text)]);
  const turn = used[series.kind]++;
  series.line = {
    arena: {width: 34, color: shades[turn % shades.length]},
    call: {width: 18, color: colours[turn % colours.length]},
    gil: {width: 6, color: "#d13b3b"},
  }[series.kind];
}

function visible(series, from, to) {
  const pixel = (to - from) / 1200, x = [], y = [];
  for (const [lane, times] of series.lanes) {
    let end = -Infinity;
    for (let i = 0; i < times.length && times[i] <= to; i += 2) {
      if (times[i + 1] < from) continue;
      const start = Math.max(times[i], from), wide = times[i + 1] - times[i] > 4 * pixel;
      if (wide || start - end > pixel) {
        x.push(start, start, null);
        y.push(lane, lane, null);
      }
      // A wide call gives up its last pixel, so that its neighbour stands apart from it.
      end = Math.max(end, Math.min(times[i + 1], to) - (wide ? pixel : 0));
      x[x.length - 2] = Math.max(end, x[x.length - 3] + pixel);
    }
  }
  return {type: "scatter", mode: "lines", name: series.name, x, y,
          line: {...series.line, simplify: false},
          hoverinfo: series.kind === "arena" ? "skip" : "x+name", hoverlabel: {namelength: -1}};
}

function draw(from, to) {
  return Plotly.react(plot, data.series.map(series => visible(series, from, to)), {
    height: 130 + 44 * data.lanes.length,
    margin: {t: 10, r: 10, b: 40},
    xaxis: {range: [from, to], title: {text: "milliseconds"}, zeroline: false},
    yaxis: {range: [data.lanes.length - 0.5, -0.5], tickvals: data.lanes.map((_, lane) => lane),
            ticktext: data.lanes, fixedrange: true, automargin: true, showgrid: false, zeroline: false},
    showlegend: true,
    legend: {orientation: "h", yanchor: "bottom", y: 1, uirevision: "kept"},
  }, {responsive: true, displayModeBar: false, doubleClick: "autosize"});
}

draw(0, data.duration).then(() => plot.on("plotly_relayout", change => {
  if (change["xaxis.autorange"]) draw(0, data.duration);
  else if (Object.keys(change).some(key => key.startsWith("xaxis"))) draw(...plot.layout.xaxis.range);
}));
