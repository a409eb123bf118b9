// One step's errors against their limits, on a logarithmic axis with a row for 0 and one for ∞.

function drawOrderPlot(canvas, column) {
  const HEIGHT = 240, INFINITE = 28, TOP = 48, BOTTOM = HEIGHT - 32, ZERO = HEIGHT - 10;
  const pen = penOf(canvas, HEIGHT);
  const width = canvas.clientWidth - LEFT, sites = grid.sites.length;
  const seen = [...grid.sites.keys()].filter((site) => grid.standing(site, column) !== UNSEEN);
  const powers = seen
    .flatMap((site) => [grid.error(site, column), grid.limit(site, column)])
    .map(Math.log10)
    .filter(Number.isFinite);
  const low = Math.floor(powers.reduce((a, b) => Math.min(a, b), powers[0] ?? -8));
  const high = Math.floor(powers.reduce((a, b) => Math.max(a, b), powers[0] ?? -1)) + 1;
  const x = (site) => LEFT + ((site + 0.5) * width) / sites;
  const y = (size) =>
    size === 0 ? ZERO : size === Infinity ? INFINITE
      : BOTTOM - ((Math.log10(size) - low) / (high - low)) * (BOTTOM - TOP);

  const rule = (size, text) => {
    pen.fillStyle = colour("rule");
    pen.fillRect(LEFT, Math.round(y(size)), width, 1);
    label(pen, text, LEFT - 6, y(size), "right");
  };
  rule(0, "0");
  rule(Infinity, "∞");
  for (let power = low; power <= high; power += Math.ceil((high - low) / 8)) rule(10 ** power, `1e${power}`);

  const dash = Math.max(2, Math.min(24, (0.8 * width) / sites));
  const radius = Math.max(1.2, Math.min(3.5, dash / 3));
  pen.fillStyle = colour("faint");
  for (const site of seen) pen.fillRect(x(site) - dash / 2, y(grid.limit(site, column)) - 0.5, dash, 1.5);
  [pen.fillStyle, pen.strokeStyle, pen.lineWidth] = [colour("dot"), colour("differs"), radius / 2];
  for (const site of seen) {
    const [cx, cy, arm] = [x(site), y(grid.error(site, column)), radius + 1];
    pen.beginPath();
    if (grid.standing(site, column) === DIFFERS) {
      for (const slope of [1, -1]) {
        pen.moveTo(cx - arm, cy - slope * arm);
        pen.lineTo(cx + arm, cy + slope * arm);
      }
      pen.stroke();
    } else {
      pen.arc(cx, cy, radius, 0, 2 * Math.PI);
      pen.fill();
    }
  }
  if (grid.first?.[1] === column) pointAtFirst(pen, x(grid.first[0]), canvas.clientWidth);

  addTip(canvas, (px, py) => {
    const far = (site) => Math.hypot(4 * (x(site) - px), y(grid.error(site, column)) - py);
    return seen.length && px >= LEFT ? [seen.reduce((a, b) => (far(b) < far(a) ? b : a)), column] : null;
  });
}
