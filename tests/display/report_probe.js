// Runs inside the report, in a frame: interacts with it, and leaves the results on the host page.
addEventListener("securitypolicyviolation", () => console.error("policy violation"));
const selectAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const waitForLayout = () => new Promise((resolve) => setTimeout(resolve, 1000));
const fitsWindow = () => document.documentElement.scrollWidth <= innerWidth;
const countDrawn = () => selectAll("figure").filter((f) => selectAll("svg path", f).length > 5).length;
const getColumn = (i) => selectAll("#groups tbody tr").map((row) => row.cells[i].textContent);
const getChartWidths = () => selectAll("figure svg").map((svg) => svg.getBoundingClientRect().width);

// Chart text that is truncated, clipped, scaled below 9.5 px, or overlaps other text.
function findTextDefects() {
  return selectAll("figure svg").flatMap((svg) => {
    const bounds = svg.getBoundingClientRect(), scale = bounds.width / svg.viewBox.baseVal.width;
    const texts = selectAll("text", svg)
      .filter((node) => node.textContent && node.getAttribute("opacity") !== "0")
      .map((node) => ({node, text: node.textContent, box: node.getBoundingClientRect()}));
    const overlaps = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1 &&
      Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 2;
    return texts.flatMap(({node, text, box}, index) => [
      scale * parseFloat(node.getAttribute("font-size")) < 9.5 && `small: ${text}`,
      text.endsWith("…") && `truncated: ${text}`,
      (box.left < bounds.left - 1 || box.right > Math.min(bounds.right, innerWidth) + 1 ||
        box.top < bounds.top - 1 || box.bottom > bounds.bottom + 1) && `clipped: ${text}`,
      ...texts.slice(0, index).map((other) => overlaps(box, other.box) && `overlap: ${text}, ${other.text}`),
    ]).filter(Boolean);
  });
}

function probeTable(query) {
  const search = document.querySelector("input"), container = document.querySelector("#groups .scroll");
  const header = selectAll("#groups th button").find((button) => button.textContent === "slope");
  const searchFor = (text) => {
    search.value = text;
    search.dispatchEvent(new Event("input"));
    return getColumn(0);
  };
  const results = {initialOrder: getColumn(0)};
  container.scrollTo(1e4, 1e4);
  const key = container.querySelector("tbody td").getBoundingClientRect();
  results.keyOffset = key.left - container.getBoundingClientRect().left;
  results.scrolled = [container.scrollLeft, container.scrollTop];
  header.click();
  Object.assign(results, {ascending: getColumn(0), scrollAfterSort: container.scrollTop});
  header.click();
  Object.assign(results, {descending: getColumn(0), matches: searchFor(query)});
  results.linked = selectAll(".warning a").map((link) => (link.click(), getColumn(0)));
  searchFor("");
  document.getElementById("more").click();
  results.rowCount = getColumn(0).length;
  searchFor(query);
  return results;
}

addEventListener("load", async () => {
  await waitForLayout();
  const results = {drawnCollapsed: countDrawn()};
  selectAll("summary").forEach((summary) => summary.click());
  await waitForLayout();
  Object.assign(results, document.getElementById("groups") && probeTable(QUERY), {
    figureCount: selectAll("figure").length,
    drawn: countDrawn(),
    fits: fitsWindow(),
    defects: findTextDefects(),
    chartWidths: getChartWidths(),
    texts: selectAll("figure").map((f) => selectAll("text", f).map((node) => node.textContent)),
    background: getComputedStyle(document.body).backgroundColor,
  });
  frameElement.width = 844;
  // Virtual time renders no frames, and a browser fires resize only when it renders one.
  dispatchEvent(new Event("resize"));
  await waitForLayout();
  Object.assign(results, {
    fitsRotated: fitsWindow(),
    defectsRotated: findTextDefects(),
    chartWidthsRotated: getChartWidths(),
    imageCount: selectAll("img").length,
    requestCount: performance.getEntriesByType("resource").length,
  });
  parent.document.body.dataset.results = JSON.stringify(results);
  frameElement.remove();
});
