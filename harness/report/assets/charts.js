// The waveform and the plot of logit error by step.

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

const PLOT = { width: 820, height: 190, left: 44, right: 712, top: 10, bottom: 164, widestBar: 28 };

/** Levels are hundredths of a decade; null stands for NaN or infinity. */
function errorPlot({ plot, error, tolerance }) {
  const scale = logScale([...plot.levels, plot.limit].filter(Number.isFinite));
  const pitch = Math.min((PLOT.right - PLOT.left) / plot.levels.length, 3 * PLOT.widestBar);
  const centre = (index) => PLOT.left + pitch * (index + 0.5);
  const label = `Logit error over ${plot.steps} steps: largest ${error ?? "unknown"}, tolerance ${tolerance ?? "none"}`;
  const labelEvery = Math.ceil(plot.levels.length / 12);
  return svg(
    "svg.plot",
    { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": label },
    scale.decades.map((decade) => gridLine(decade, scale.y(100 * decade))),
    plot.levels.map((level, index) => [
      errorBar(plot, index, centre(index), Math.min(0.75 * pitch, PLOT.widestBar), scale),
      index % labelEvery === 0 &&
        svg("text", { x: centre(index), y: PLOT.bottom + 17, "text-anchor": "middle" }, `${index * plot.stride}`),
    ]),
    svg("text", { x: PLOT.right + 6, y: PLOT.bottom + 17 }, "step"),
    "limit" in plot && toleranceLine(tolerance, scale.y(plot.limit)),
  );
}

function logScale(levels) {
  const known = levels.length ? levels : [0];
  const lowest = Math.floor(Math.min(...known) / 100 - 0.3);
  const span = Math.ceil(Math.max(...known) / 100 + 0.1) - lowest;
  const every = Math.ceil(span / 6);
  return {
    decades: Array.from({ length: Math.floor(span / every) + 1 }, (_, index) => lowest + index * every),
    y: (level) => PLOT.bottom - ((level / 100 - lowest) / span) * (PLOT.bottom - PLOT.top),
  };
}

function gridLine(decade, y) {
  return [
    svg("line.grid", { x1: PLOT.left, x2: PLOT.right, y1: y, y2: y }),
    svg("text", { x: PLOT.left - 6, y: y + 4, "text-anchor": "end" }, decade === 0 ? "1" : `1e${decade}`),
  ];
}

function toleranceLine(tolerance, y) {
  return [
    svg("line.limit", { x1: PLOT.left, x2: PLOT.right, y1: y, y2: y }),
    svg("text.limit", { x: PLOT.right + 6, y: y + 4 }, `tolerance ${tolerance}`),
  ];
}

function errorBar({ levels, limit, stride, steps }, index, centre, width, scale) {
  const level = levels[index];
  const [first, last] = [index * stride, Math.min((index + 1) * stride, steps) - 1];
  const where = first === last ? `step ${first}` : `worst of steps ${first} to ${last}`;
  const value = level === null ? "not a finite number" : `about ${(10 ** (level / 100)).toExponential(1)}`;
  const y = level === null ? PLOT.top : scale.y(level);
  return svg(
    level === null || level > limit ? "rect.over" : "rect",
    { x: centre - width / 2, y, width, height: PLOT.bottom - y },
    svg("title", {}, `${where}: ${value}`),
  );
}
