"use strict";
// Shows the mark nearest to the pointer. Marks are [x, y, text] or [x, y, xValue, yValue], in the SVG's units.
for (const plot of document.querySelectorAll(".plot")) {
  const { axes, series } = JSON.parse(plot.querySelector("script").textContent);
  const { width, height } = plot.querySelector("svg").viewBox.baseVal;
  const [tip, spot] = ["tip", "spot"].map((className) =>
    Object.assign(document.createElement("div"), { className }),
  );
  const marks = series.flatMap(([name, marks]) => marks.map(([x, y, ...values]) => ({ name, x, y, values })));
  const describe = (value, axis) =>
    typeof value === "string" ? value : `${axes[axis]}: ${Number(value.toPrecision(5))}`;

  const show = (event) => {
    const box = plot.getBoundingClientRect();
    const scale = width / box.width;
    const [x, y] = [(event.clientX - box.left) * scale, (event.clientY - box.top) * scale];
    const distance = (mark) => Math.hypot(mark.x - x, mark.y - y);
    const mark = marks.reduce((best, next) => (distance(next) < distance(best) ? next : best), marks[0]);
    if (!mark) return;
    const [left, top] = [(100 * mark.x) / width, (100 * mark.y) / height];
    tip.textContent = [mark.name, ...mark.values.map(describe)].filter(Boolean).join("\n");
    for (const { style } of [tip, spot]) Object.assign(style, { left: `${left}%`, top: `${top}%` });
    // Shifted by its own share of the way across, the tooltip never leaves the chart.
    tip.style.transform = `translate(-${left}%, ${top < 40 ? "12px" : "calc(-100% - 12px)"})`;
    plot.append(spot, tip);
  };
  plot.addEventListener("pointermove", show);
  plot.addEventListener("pointerdown", show);
  plot.addEventListener("pointerleave", (event) => {
    if (event.pointerType !== "touch") [tip, spot].forEach((element) => element.remove());
  });
}
