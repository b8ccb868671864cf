// Pins the key columns of every table, so that a row's name stays in view while it scrolls.
for (const container of document.querySelectorAll(".scroll:not([data-keys='0'])")) {
  const keyCount = Number(container.dataset.keys), rows = container.querySelectorAll("tr");
  container.style.setProperty("--keys", keyCount);
  for (const row of rows) {
    const cells = [...row.cells].slice(0, keyCount);
    cells.forEach((cell, index) => {
      cell.className = "key";
      cell.style.left = `var(--left${index})`;
    });
    cells[0].dataset.otherKeys = cells.slice(1).map((cell) => `\n${cell.textContent}`).join("");
  }
  const headers = [...rows[0].cells].slice(0, keyCount);
  const observer = new ResizeObserver(() => headers.reduce((left, header, index) => {
    container.style.setProperty(`--left${index}`, `${left}px`);
    return left + header.getBoundingClientRect().width;
  }, 0));
  headers.forEach((header) => observer.observe(header));
}

// Sorts and searches the table of all groups. Laying out 10,000 rows is slow, so it shows a page.
if (document.getElementById("groups")) {
  const PAGE_SIZE = 250, section = document.getElementById("groups");
  const body = section.querySelector("tbody"), headers = [...section.querySelectorAll("th")];
  const search = section.querySelector("input"), showAll = document.getElementById("more");
  const normalize = (text) => text.toLowerCase().replace(/[\s_]+/g, " ").trim();
  const entries = [...body.rows].map((row) => {
    const labels = [...row.cells].filter((cell) => cell.style.textAlign === "left");
    return {row, labels: normalize(labels.map((cell) => cell.textContent).join(" ")), warnings: []};
  });
  let limit = PAGE_SIZE;

  const render = (rowLimit = limit) => {
    const query = normalize(search.value);
    let matches = entries.filter(({labels}) => labels.includes(query));
    if (!matches.length) {
      matches = entries.filter(({warnings}) => warnings.some((text) => text.includes(query)));
    }
    const shown = matches.slice(0, rowLimit), formatCount = (list) => list.length.toLocaleString("en");
    body.replaceChildren(...shown.map(({row}) => row));
    section.querySelector("output").value = `${formatCount(shown)} of ${formatCount(entries)}` +
      (query ? `; ${formatCount(matches)} match the search` : "");
    showAll.hidden = shown.length === matches.length;
  };
  const renderFromTop = () => {
    render();
    section.querySelector(".scroll").scrollTop = 0;
  };

  for (const link of document.querySelectorAll(".warning a")) {
    const text = link.previousElementSibling.textContent, normalized = normalize(text);
    for (const index of JSON.parse(link.dataset.rows)) entries[index].warnings.push(normalized);
    link.addEventListener("click", (event) => {
      event.preventDefault();
      search.value = text;
      renderFromTop();
      section.scrollIntoView();
    });
  }
  headers.forEach((header, column) => header.addEventListener("click", () => {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of headers) other.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    // A missing value has no rank, and sorts last in both directions.
    for (const entry of entries) entry.rank = sign * entry.row.cells[column].dataset.rank || 1e9;
    entries.sort((a, b) => a.rank - b.rank);
    renderFromTop();
  }));
  search.addEventListener("input", renderFromTop);
  showAll.addEventListener("click", () => render(limit = Infinity));
  addEventListener("beforeprint", () => render(Infinity));
  addEventListener("afterprint", () => render());
  render();
}
