// What both charts need of a canvas.

const LEFT = 62; // Room for labels; the charts share their horizontal axis.

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

// Clears the canvas, and returns a pen that works in CSS pixels.
function penOf(canvas, height) {
  canvas.style.height = `${height}px`;
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "12px system-ui, sans-serif";
  pen.textBaseline = "middle";
  return pen;
}

function label(pen, text, x, y, align, ink = "faint") {
  pen.fillStyle = colour(ink);
  pen.textAlign = align;
  pen.fillText(text, x, y);
}

// Points at the first finding from the strip above a chart.
function pointAtFirst(pen, x, width) {
  label(pen, "▼", x, 9, "center", "ink");
  const onLeft = x > width / 2;
  const [name, kind] = grid.sites[grid.first[0]];
  const text = `first: ${name.length > 60 ? "…" + name.slice(-59) : name} (${kind})`;
  label(pen, text, x + (onLeft ? -10 : 10), 9, onLeft ? "right" : "left", "ink");
}

// `cellAt` gives the site and column under a point, or null.
function addTip(canvas, cellAt) {
  const tip = document.getElementById("tip");
  canvas.onmouseleave = () => (tip.hidden = true);
  canvas.onmousemove = (event) => {
    const cell = cellAt(event.offsetX, event.offsetY);
    tip.hidden = !cell;
    if (!cell) return;
    tip.textContent = describeCell(...cell);
    tip.style.left = "0";
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${event.clientY + 16}px`;
  };
}
