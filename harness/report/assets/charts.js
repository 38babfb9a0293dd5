// The waveform and the plots of error by step and by module.

function audioPlayer({ audio: source, peaks }) {
  const audio = html("audio", { controls: "", src: source, "aria-label": "The clip" });
  const bars = peaks.map((peak, x) => {
    const height = Math.max(peak, 2);
    return svg("rect", { x: x + 0.15, y: 50 - height / 2, width: 0.7, height });
  });
  const seek = (event) => {
    const { left, width } = event.currentTarget.getBoundingClientRect();
    if (Number.isFinite(audio.duration)) audio.currentTime = (audio.duration * (event.clientX - left)) / width;
  };
  audio.addEventListener("timeupdate", () => {
    const played = (bars.length * audio.currentTime) / audio.duration;
    bars.forEach((bar, index) => bar.classList.toggle("played", index < played));
  });
  const frame = { viewBox: `0 0 ${bars.length} 100`, preserveAspectRatio: "none", "aria-hidden": "true" };
  return html("div.player", {}, audio, svg("svg.waveform", { ...frame, onclick: seek }, bars));
}

/** Levels are hundredths of a decade; null stands for NaN or infinity. */
function errorPlot({ plot: { levels, limit, stride, steps }, error, tolerance }) {
  const bars = levels.map((level, index) => {
    const [first, last] = [index * stride, Math.min((index + 1) * stride, steps) - 1];
    const where = first === last ? `step ${first}` : `worst of steps ${first} to ${last}`;
    const value = level === null ? "not a finite number" : `about ${(10 ** (level / 100)).toExponential(1)}`;
    return { decades: level === null ? Infinity : level / 100, title: `${where}: ${value}` };
  });
  return logPlot({
    bars,
    limit: limit === undefined ? undefined : { decades: limit / 100, label: `tolerance ${tolerance}` },
    tickLabel: (index) => index * stride,
    axis: "step",
    summary: `Logit error over ${steps} steps: largest ${error ?? "unknown"}, tolerance ${tolerance ?? "none"}`,
  });
}

/** An error this far under the noise says no more than 0 does, and would stretch the scale. */
const SMALLEST_OVER_NOISE = 0.01;

/** `first`, `second` and the ends of `span` are indices of `modules`. */
function sitePlot({ modules, values, threshold, first, second, span }) {
  const brief = (value) => (Number.isFinite(value) ? `${Number(value.toPrecision(3))}` : "not finite");
  const bars = values.map((value, index) => {
    if (value === null) return null;
    const decades = value < SMALLEST_OVER_NOISE ? -Infinity : Math.log10(value);
    return { decades, title: `${modules[index]}: ${brief(value)}` };
  });
  const gaps = bars.filter((bar) => !bar).length;
  const marks = [
    first !== undefined && { from: first, to: first, label: "first to differ" },
    span && { from: span[0], to: span[1], label: "in this range" },
    second !== undefined && { from: second, to: second, label: "second fault" },
  ];
  return [
    html("h4", {}, "Error over noise, module by module"),
    logPlot({
      bars,
      limit: threshold ? { decades: Math.log10(threshold), label: `threshold ${brief(threshold)}` } : undefined,
      marks: marks.filter(Boolean),
      tickLabel: (index) => index,
      axis: "modules, as they run",
      note: gaps && `Gaps: ${gaps} of ${modules.length} modules had no tensor to compare`,
      summary: `Error over noise in ${modules.length} modules`,
    }),
  ];
}

// Heights are pixels and widths are shares, with no viewBox, so that text keeps its size at any width.
const PLOT = { bars: 140, markRow: 17, top: 8, ticks: 22, stub: 2, widestPitch: 10, mostTicks: 6 };

/** A bar is null for a gap. `decades` is the logarithm of a value, and may be infinite either way. */
function logPlot({ bars, limit, marks = [], tickLabel, axis, note, summary }) {
  const top = PLOT.top + PLOT.markRow * marks.length;
  const bottom = top + PLOT.bars;
  const scale = logScale([...bars, limit].map((each) => each?.decades).filter(Number.isFinite), top, bottom);
  const pitch = Math.min(100 / bars.length, PLOT.widestPitch);
  const x = (position) => `${pitch * position}%`;
  const across = (name, y) => svg(name, { x1: 0, x2: "100%", y1: y, y2: y });

  const bar = ({ decades, title }, index) => {
    const isOver = decades === Infinity || decades > limit?.decades;
    const y = Math.min(scale.y(decades), bottom - PLOT.stub);
    const box = { x: x(index + 0.125), y, width: x(0.75), height: bottom - y };
    return svg(isOver ? "rect.bar.over" : "rect.bar", box, svg("title", {}, title));
  };
  const mark = ({ from, to, label }, row) => {
    const [middle, y] = [(from + to + 1) / 2, PLOT.markRow * row + 12];
    const isRight = pitch * middle > 50;
    const end = from === to && bars[from] ? Math.min(scale.y(bars[from].decades), bottom - PLOT.stub) : top;
    return svg(
      "g.marker",
      {},
      from < to && svg("rect.span", { x: x(from), y: top, width: x(to + 1 - from), height: PLOT.bars }),
      svg("line", { x1: x(middle), x2: x(middle), y1: y - 9, y2: end }),
      svg("circle", { cx: x(middle), cy: end, r: 3.5 }),
      svg("text", { x: x(middle), dx: isRight ? -5 : 5, y, "text-anchor": isRight ? "end" : "start" }, label),
    );
  };
  const tick = (index) => svg("text", { x: x(index + 0.5), y: bottom + 16, "text-anchor": "middle" }, `${tickLabel(index)}`);
  const ticksApart = roundUp(bars.length / PLOT.mostTicks);

  const drawing = svg(
    "svg",
    { height: bottom + PLOT.ticks, role: "img", "aria-label": summary },
    scale.decades.map((decade) => [
      across("line.grid", scale.y(decade)),
      svg("text", { x: -6, y: scale.y(decade) + 4, "text-anchor": "end" }, powerOfTen(decade)),
    ]),
    bars.map((each, index) => [each && bar(each, index), index % ticksApart === 0 && tick(index)]),
    limit && across("line.limit", scale.y(limit.decades)),
    marks.map(mark),
  );
  const legend = [html("span", {}, axis), limit && html("span.limit", {}, limit.label), note && html("span", {}, note)];
  return html("figure.plot", {}, drawing, html("figcaption", {}, legend));
}

function logScale(decades, top, bottom) {
  const known = decades.length ? decades : [0];
  const lowest = Math.floor(Math.min(...known) - 0.3);
  const span = Math.ceil(Math.max(...known) + 0.1) - lowest;
  const every = Math.ceil(span / 6);
  return {
    decades: Array.from({ length: Math.floor(span / every) + 1 }, (_, index) => lowest + index * every),
    y: (decade) => bottom - Math.min(Math.max((decade - lowest) / span, 0), 1) * (bottom - top),
  };
}

/** To 1, 2, 5, 10, 20 and so on. */
function roundUp(amount) {
  const power = 10 ** Math.max(Math.floor(Math.log10(amount)), 0);
  return power * [1, 2, 5, 10].find((factor) => power * factor >= amount);
}

/** In the notation of the figures and messages beside the plot. */
function powerOfTen(decade) {
  if (decade >= -4 && decade <= 5) return `${Number(`1e${decade}`)}`;
  return `1e${decade < 0 ? "-" : "+"}${`${Math.abs(decade)}`.padStart(2, "0")}`;
}
