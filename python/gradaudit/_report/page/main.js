// Ties the parts together.

function draw() {
  if (!grid.sites.length) return;
  const step = document.getElementById("step");
  drawLegend(document.getElementById("legend"));
  drawOrderPlot(document.getElementById("order-plot"), step.selectedIndex);
  drawHeatMap(document.getElementById("heat-map"), step.selectedIndex, (column) => {
    step.selectedIndex = column;
    draw();
  });
}

function setDark(dark) {
  document.documentElement.classList.toggle("dark", dark);
  draw();
}

if (grid.sites.length) {
  const step = document.getElementById("step");
  for (const column of grid.steps.keys()) element("option", step, stepName(column));
  step.selectedIndex = grid.first ? grid.first[1] : grid.steps.length - 1;
  step.oninput = onresize = draw;
  setUpTable();
}
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.onchange = () => setDark(prefersDark.matches);
document.getElementById("theme").onclick = () => setDark(!document.documentElement.classList.contains("dark"));
setDark(prefersDark.matches);
