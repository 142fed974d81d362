// Zooming and details on hover, for charts that are already drawn (see svg.py).
//
// Every chart shows the same stretch of one axis, `view`, in nanoseconds. An element with data-at
// is placed by that time: a <rect> gets a new x and width, and a <g> a new transform. Text from
// the recording only ever reaches the page through textContent.
"use strict";

const toolbar = document.getElementById("zoom");
const tip = document.getElementById("tip");
const axis = JSON.parse(toolbar.dataset.axis);

const SECOND = 1e9;
const MINUTE = 60 * SECOND;
const HOUR = 60 * MINUTE;
const DAY = 24 * HOUR;
const LONG_UNITS = [["d", DAY], ["h", HOUR], ["min", MINUTE]];
const SHORT_UNITS = [["s", SECOND], ["ms", 1e6], ["µs", 1e3], ["ns", 1]];
const SIZE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const SHORTEST_VIEW = 1000;
const SHORTEST_DRAG = 4; // pixels
const REACH = 4; // how many pixels from a thin bar still count as on it

let view = { from: 0, to: axis.length };
let drag = null;
const earlierViews = [];

const numbers = (text) => text.split(" ").map(Number);
const xOf = (time) => ((time - view.from) / (view.to - view.from)) * axis.width;
const timeOf = (x) => view.from + (x / axis.width) * (view.to - view.from);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const threeDigits = (value) => Number(value.toPrecision(3)).toLocaleString("en");

function create(parent, tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function sayDuration(ns) {
  const [name, unit] = [...LONG_UNITS, ...SHORT_UNITS].find(([, unit]) => ns >= unit) ?? ["ns", 1];
  return `${threeDigits(ns / unit)} ${name}`;
}

function sayAmount(value, unit) {
  if (unit === "ns") return sayDuration(value);
  if (unit === "count") return Math.round(value).toLocaleString("en");
  const power = clamp(Math.floor(Math.log2(value) / 10), 0, SIZE_UNITS.length - 1);
  return `${threeDigits(value / 1024 ** power)} ${SIZE_UNITS[power]}`;
}

// A place on the axis, with as many digits as tell two that are `step` apart.
function sayTime(time, step, withDate) {
  const decimals = (unit) => clamp(Math.ceil(Math.log10(unit / step) - 1e-9), 0, 9);
  if (axis.clock === null) {
    const [name, unit] =
      LONG_UNITS.find(([, unit]) => step >= unit) ?? SHORT_UNITS.find(([, unit]) => view.to >= unit);
    return `${(time / unit).toFixed(decimals(unit))} ${name}`;
  }
  const sinceMidnight = Math.round(axis.clock.ns + time);
  const seconds = Math.floor(sinceMidnight / SECOND);
  const stamp = new Date((axis.clock.day * (DAY / SECOND) + seconds) * 1000).toISOString();
  const [date, clock] = stamp.split("T");
  if (step >= DAY) return date;
  let text = clock.slice(0, step >= MINUTE ? 5 : 8);
  if (step < SECOND) {
    const fraction = String(sinceMidnight - seconds * SECOND).padStart(9, "0");
    text += `.${fraction.slice(0, decimals(SECOND))}`;
  }
  return withDate || sinceMidnight % DAY === 0 ? `${date} ${text}` : text;
}

function readChart(svg) {
  const plot = svg.querySelector(".plot");
  const spans = [...plot.querySelectorAll("rect[data-at]")].map((element) => {
    const [from, to] = numbers(element.dataset.at);
    const top = Number(element.getAttribute("y"));
    const bottom = top + Number(element.getAttribute("height"));
    const details = element.textContent;
    element.replaceChildren(); // or the browser would show them a second time
    return { element, from, to, top, bottom, details };
  });
  const layers = [...plot.querySelectorAll("g[data-at]")].map((element) => {
    const [from, to] = numbers(element.dataset.at);
    const [top, height] = numbers(element.dataset.row ?? "0 0");
    return { element, from, to, top, height, columns: Number(element.dataset.columns) };
  });
  const selection = create(plot, "rect", { class: "selection", height: "100%", width: 0 });
  const cursor = create(plot, "rect", { class: "cursor", height: "100%", width: 0 });
  return { svg, plot, spans, layers, selection, cursor, ticks: svg.querySelector(".ticks") };
}

const charts = [...document.querySelectorAll("svg.zooms")].map(readChart);

function placeSpan(chart, { element, from, to, top }) {
  const isInView = to >= view.from && from <= view.to;
  const left = clamp(xOf(from), 0, axis.width - 1);
  const width = isInView ? Math.max(Math.min(xOf(to), axis.width) - left, 1) : 0;
  element.setAttribute("x", left);
  element.setAttribute("width", width);
  const label = element.dataset.label;
  if (label && width > axis.letterWidth * (label.length + 1)) {
    create(chart.plot, "text", { class: "inside", x: left + 3, y: top + 12 }, label);
  }
}

function drawTicks(chart) {
  const step = axis.steps.find((step) => step * axis.mostTicks >= view.to - view.from);
  const shift = axis.clock === null ? 0 : axis.clock.ns;
  const first = Math.ceil((view.from + shift) / step) * step - shift;
  chart.ticks.replaceChildren();
  for (let time = first; time <= view.to; time += step) {
    const x = xOf(time);
    create(chart.ticks, "path", { d: `M${x} 0v6` });
    // Where labels are long, the date would run into the next. The toolbar has it.
    const withDate = time === first && step >= SECOND;
    create(chart.ticks, "text", { class: "middle", x, y: 18 }, sayTime(time, step, withDate));
  }
}

function redraw() {
  for (const chart of charts) {
    for (const label of chart.plot.querySelectorAll(".inside")) label.remove();
    for (const span of chart.spans) placeSpan(chart, span);
    for (const { element, from, to, columns } of chart.layers) {
      const scale = (xOf(to) - xOf(from)) / columns;
      element.setAttribute("transform", `translate(${xOf(from)}) scale(${scale} 1)`);
    }
    drawTicks(chart);
  }
  const length = view.to - view.from;
  const start = sayTime(view.from, length / axis.width, true);
  document.getElementById("showing").textContent = `Showing ${sayDuration(length)} from ${start}.`;
  document.getElementById("back").disabled = earlierViews.length === 0;
}

function show(from, to) {
  // Doubles lose the last digits of a long axis, so the shortest view grows with it.
  const shortest = Math.max(SHORTEST_VIEW, axis.length / 1e12);
  const length = Math.min(Math.max(to - from, shortest), axis.length);
  const start = clamp((from + to - length) / 2, 0, axis.length - length);
  earlierViews.push(view);
  view = { from: start, to: start + length };
  redraw();
}

// The bar under the pointer, or else the nearest within reach. Of several, the shortest.
function spanDetails(chart, { x, y }) {
  const distance = (span) => Math.max(xOf(span.from) - x, x - xOf(span.to), 0);
  const near = chart.spans.filter(
    (span) => span.details && span.top <= y && y <= span.bottom && distance(span) <= REACH,
  );
  near.sort((a, b) => distance(a) - distance(b) || a.to - a.from - (b.to - b.from));
  return near[0]?.details;
}

function layerDetails(chart, { x, y }, target) {
  const layer = chart.layers.find(({ top, height }) => top <= y && y < top + height);
  if (!layer) return undefined;
  const { name, unit, values, addresses } = layer.element.dataset;
  if (addresses) {
    const rows = addresses.split(" ");
    const address = rows[Math.floor(((y - layer.top) / layer.height) * rows.length)];
    const time = sayTime(timeOf(x), (view.to - view.from) / axis.width, true);
    return `0x${address} at ${time}: ${target.dataset.name ?? "nothing was seen"}`;
  }
  // Many steps may share a pixel, and the highest of them is the one that is seen.
  const amounts = numbers(values);
  const step = (layer.to - layer.from) / layer.columns;
  const columnAt = (pixel) => Math.floor((timeOf(pixel) - layer.from) / step);
  let best = columnAt(x);
  if (xOf(view.from + step) < REACH) {
    for (let column = columnAt(x - REACH); column <= columnAt(x + REACH); column++) {
      if (amounts[column] > (amounts[best] ?? 0)) best = column;
    }
  }
  if (!amounts[best]) return undefined;
  const start = sayTime(layer.from + best * step, step, true);
  return `${name}: ${sayAmount(amounts[best], unit)} in the ${sayDuration(step)} from ${start}`;
}

function pointOf(chart, event) {
  const point = new DOMPoint(event.clientX, event.clientY);
  return point.matrixTransform(chart.svg.getScreenCTM().inverse());
}

function stretchOver(name, left, width) {
  for (const chart of charts) {
    chart[name].setAttribute("x", left);
    chart[name].setAttribute("width", width);
  }
}

function showTip(details, event) {
  tip.hidden = !details;
  if (!details) return;
  tip.textContent = details;
  const room = document.documentElement.clientWidth - tip.offsetWidth - 8;
  tip.style.left = `${clamp(event.clientX + 12, 0, Math.max(room, 0))}px`;
  tip.style.top = `${event.clientY + 16}px`;
}

function endDrag() {
  drag = null;
  stretchOver("selection", 0, 0);
}

for (const chart of charts) {
  const xAt = (event) => clamp(pointOf(chart, event).x, 0, axis.width);
  chart.plot.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    drag = xAt(event);
    chart.plot.setPointerCapture(event.pointerId);
  });
  chart.plot.addEventListener("pointermove", (event) => {
    const x = xAt(event);
    stretchOver("cursor", x, 1);
    if (drag === null) {
      const point = pointOf(chart, event);
      showTip(spanDetails(chart, point) ?? layerDetails(chart, point, event.target), event);
    } else {
      stretchOver("selection", Math.min(drag, x), Math.abs(x - drag));
      showTip(sayDuration(Math.abs(timeOf(x) - timeOf(drag))), event);
    }
  });
  chart.plot.addEventListener("pointerup", (event) => {
    const x = xAt(event);
    if (drag !== null && Math.abs(x - drag) >= SHORTEST_DRAG) {
      show(timeOf(Math.min(drag, x)), timeOf(Math.max(drag, x)));
    }
    tip.hidden = true;
    endDrag();
  });
  chart.plot.addEventListener("pointercancel", endDrag);
  chart.plot.addEventListener("pointerleave", () => {
    tip.hidden = true;
    stretchOver("cursor", 0, 0);
  });
  chart.plot.addEventListener("dblclick", () => show(0, axis.length));
}

for (const button of toolbar.querySelectorAll("button[data-at]")) {
  button.addEventListener("click", () => show(...numbers(button.dataset.at)));
}
document.getElementById("back").addEventListener("click", () => {
  view = earlierViews.pop();
  redraw();
});
toolbar.hidden = false;
redraw();
