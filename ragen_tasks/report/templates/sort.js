// A click on a heading sorts its table. Numbers start from the largest, but for ranks; empty cells stay last.

for (const button of document.querySelectorAll("table.sortable th button")) {
  const heading = button.parentElement, table = heading.closest("table");
  const numeric = heading.classList.contains("number");
  const key = (row) => row.cells[heading.cellIndex].dataset.sort ?? row.cells[heading.cellIndex].textContent;
  button.addEventListener("click", () => {
    const before = heading.getAttribute("aria-sort");
    const ascending = before ? before === "descending" : !numeric || heading.cellIndex === 0;
    for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
    const compare = (a, b) => (numeric ? a - b : a.localeCompare(b)) * (ascending ? 1 : -1);
    const rows = [...table.tBodies[0].rows];
    table.tBodies[0].append(...rows.sort((a, b) => !key(a) - !key(b) || compare(key(a), key(b))));
  });
}
