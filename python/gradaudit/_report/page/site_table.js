// The table of sites. Only a page of rows is in the document at a time.

// A site's first step that differs, or else the one nearest to its limit.
function summarize(site) {
  const share = (column) => grid.error(site, column) / grid.limit(site, column) || 0;
  let worst = 0, differing = 0;
  for (let column = 0; column < grid.steps.length; column++) {
    const [now, before] = [grid.standing(site, column), grid.standing(site, worst)];
    differing += now === DIFFERS;
    if (now > before || (now === before && now === WITHIN && share(column) > share(worst))) worst = column;
  }
  const [name, kind] = grid.sites[site];
  const [standing, error, limit] = [grid.standing, grid.error, grid.limit].map((of) => of(site, worst));
  return { order: site, name, kind, standing, column: worst, error, limit, differing };
}

// Whether the glob's pieces between stars appear in the name, in their order.
function nameFilter(glob) {
  const pieces = glob.trim().split("*").map(
    (piece) => new RegExp(piece.replace(/[^\w?]/g, "\\$&").replaceAll("?", "."), "i"));
  return (name) => pieces.every((piece) => {
    const found = piece.exec(name);
    if (found) name = name.slice(found.index + found[0].length);
    return found;
  });
}

function setUpTable() {
  const PAGE = 100;
  const COLUMNS = [
    ["order", "#", (row) => row.order, "number"],
    ["name", "site", (row) => row.name],
    ["kind", "kind", (row) => row.kind],
    ["standing", "result", (row) => `${MARKS[row.standing]} ${STANDINGS[row.standing]}`],
    ["column", "at", (row) => (row.standing > EQUAL ? stepName(row.column) : "")],
    ["error", "error", (row) => scientific(row.error), "number"],
    ["limit", "limit", (row) => scientific(row.limit), "number"],
    ["differing", "steps that differ", (row) => row.differing, "number"],
  ];
  const [table, filter, kind, onlyDiffering, count, more] =
    ["sites", "filter", "kind", "only-differing", "count", "more"].map((id) => document.getElementById(id));
  const rows = [...grid.sites.keys()].map(summarize);
  const collator = new Intl.Collator("en", { numeric: true });
  let key = "order", direction = 1, shown = PAGE;

  function fill() {
    const matches = nameFilter(filter.value);
    const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : (a > b) - (a < b));
    const chosen = rows
      .filter((row) => matches(row.name) && [row.kind, ""].includes(kind.value))
      .filter((row) => row.differing || !onlyDiffering.checked)
      .sort((a, b) => direction * compare(a[key], b[key]));
    table.tBodies[0].replaceChildren();
    for (const row of chosen.slice(0, shown)) {
      const line = element("tr", table.tBodies[0], "", row.differing ? "differs" : "");
      for (const [, , text, className] of COLUMNS) element("td", line, text(row), className);
    }
    count.textContent = `${chosen.length} of ${rows.length} sites`;
    more.hidden = chosen.length <= shown;
    COLUMNS.forEach(([name], index) => {
      table.rows[0].cells[index].ariaSort = name !== key ? null : direction > 0 ? "ascending" : "descending";
    });
  }

  for (const [name, title, , className] of COLUMNS) {
    element("button", element("th", table.rows[0], "", className), title).onclick = () => {
      const worstFirst = ["standing", "error", "limit", "differing"].includes(name);
      [key, direction] = [name, name === key ? -direction : worstFirst ? -1 : 1];
      fill();
    };
  }
  for (const name of new Set(rows.map((row) => row.kind))) element("option", kind, name);
  onlyDiffering.checked = rows.some((row) => row.differing);
  if (onlyDiffering.checked) key = "column";
  filter.oninput = kind.oninput = onlyDiffering.oninput = () => {
    shown = PAGE;
    fill();
  };
  more.onclick = () => {
    shown *= 4;
    fill();
  };
  fill();
}
