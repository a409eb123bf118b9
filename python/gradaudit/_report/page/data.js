"use strict";
// The grid of sites by steps, as html.py packs it. Names only ever reach the page as text nodes.

const UNSEEN = 0, EQUAL = 1, WITHIN = 2, NOISY = 3, DIFFERS = 4;
const STANDINGS = ["not seen", "equal bit for bit", "within its limit", "too noisy to judge", "differs"];
const MARKS = ["", "=", "≈", "?", "✕"];

const grid = (() => {
  const data = JSON.parse(document.getElementById("data").textContent);
  const [standing, error, limit] = [data.standing, data.error, data.limit].map((text) => atob(text));
  const at = (site, column) => site * data.steps.length + column;
  const size = (bytes, index) => {
    const code = bytes.charCodeAt(2 * index) + 256 * bytes.charCodeAt(2 * index + 1);
    return code === 0 ? 0 : code === 0xffff ? Infinity : 2 ** ((code - 0x8000) / 200);
  };
  return {
    sites: data.sites,
    steps: data.steps,
    first: data.first, // The site and column of the first finding, or null.
    standing: (site, column) => standing.charCodeAt(at(site, column)),
    error: (site, column) => size(error, at(site, column)),
    limit: (site, column) => size(limit, at(site, column)),
  };
})();

const scientific = (x) => (x === 0 ? "0" : x === Infinity ? "∞" : x.toExponential(1));
const stepName = (column) => (grid.steps[column] === null ? "start" : `step ${grid.steps[column]}`);

// Of the sites from `begin` to `end`, the first that fares worst in a step.
function worstSite(begin, end, column) {
  let worst = begin;
  for (let site = begin + 1; site < end; site++) {
    if (grid.standing(site, column) > grid.standing(worst, column)) worst = site;
  }
  return worst;
}

function describeCell(site, column) {
  const standing = grid.standing(site, column);
  const sizes = `: error ${scientific(grid.error(site, column))}, limit ${scientific(grid.limit(site, column))}`;
  const [name, kind] = grid.sites[site];
  return `${name} (${kind})\n${stepName(column)}, ${STANDINGS[standing]}${standing > EQUAL ? sizes : ""}`;
}

function element(tag, parent, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}
