// The heat map of sites by steps.

// Hatches set apart what lightness alone might not.
function fillsFor(pen) {
  const hatched = (name, draw) => {
    const tile = Object.assign(document.createElement("canvas"), { width: 6, height: 6 });
    const brush = tile.getContext("2d");
    brush.fillStyle = colour(name);
    brush.fillRect(0, 0, 6, 6);
    brush.fillStyle = colour("card");
    draw(brush);
    return pen.createPattern(tile, "repeat");
  };
  const dotted = hatched("noisy", (brush) => brush.fillRect(2, 2, 2, 2));
  const striped = hatched("differs", (brush) => {
    for (let i = 0; i < 6; i++) brush.fillRect(i, 5 - i, 1, 1);
  });
  return [colour("card"), colour("equal"), colour("within"), dotted, striped];
}

function drawLegend(list) {
  list.replaceChildren();
  STANDINGS.forEach((name, standing) => {
    const item = element("li", list);
    const pen = penOf(element("canvas", item), 16);
    pen.fillStyle = fillsFor(pen)[standing];
    pen.fillRect(0, 0, 16, 16);
    item.append(name);
  });
}

function drawHeatMap(canvas, chosen, choose) {
  const TOP = 18, steps = grid.steps.length, sites = grid.sites.length;
  const rowHeight = Math.max(1, Math.min(20, Math.floor(400 / steps)));
  const stepsPerRow = Math.ceil(steps / 1000), rows = Math.ceil(steps / stepsPerRow);
  const pen = penOf(canvas, TOP + rows * rowHeight + 6);
  const width = canvas.clientWidth - LEFT;
  const bins = Math.max(1, Math.min(sites, Math.floor(width / 2)));
  const edge = (bin) => LEFT + Math.round((bin * width) / bins);
  const cellOf = (bin, row) => {
    const [begin, end] = [bin, bin + 1].map((i) => Math.ceil((i * sites) / bins));
    let worst = null;
    for (let column = row * stepsPerRow; column < Math.min(steps, (row + 1) * stepsPerRow); column++) {
      const cell = [worstSite(begin, end, column), column];
      if (!worst || grid.standing(...cell) > grid.standing(...worst)) worst = cell;
    }
    return worst;
  };

  const fills = fillsFor(pen);
  const gap = { x: width / bins >= 8 ? 1 : 0, y: rowHeight >= 8 ? 1 : 0 };
  for (let row = 0; row < rows; row++) {
    const y = TOP + row * rowHeight;
    for (let bin = 0; bin < bins; bin++) {
      pen.fillStyle = fills[grid.standing(...cellOf(bin, row))];
      pen.fillRect(edge(bin), y, edge(bin + 1) - edge(bin) - gap.x, rowHeight - gap.y);
    }
    if (row % Math.ceil(16 / rowHeight) === 0) {
      label(pen, stepName(row * stepsPerRow), LEFT - 6, y + rowHeight / 2, "right");
    }
  }
  const top = (column) => TOP + Math.floor(column / stepsPerRow) * rowHeight;
  pen.strokeStyle = colour("ink");
  pen.strokeRect(LEFT - 0.5, top(chosen) - 0.5, width, rowHeight + 1 - gap.y);
  if (grid.first) pointAtFirst(pen, LEFT + ((grid.first[0] + 0.5) * width) / sites, canvas.clientWidth);

  const cellAt = (x, y) => {
    const bin = Math.floor(((x - LEFT) * bins) / width), row = Math.floor((y - TOP) / rowHeight);
    return bin >= 0 && bin < bins && row >= 0 && row < rows ? cellOf(bin, row) : null;
  };
  addTip(canvas, cellAt);
  canvas.onclick = (event) => {
    const cell = cellAt(event.offsetX, event.offsetY);
    if (cell) choose(cell[1]);
  };
}
