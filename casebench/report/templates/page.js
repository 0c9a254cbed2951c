// Sort a table by the clicked column. Numeric columns start descending, and missing values always come last.
for (const table of document.querySelectorAll("table.sortable")) {
  const headerCells = [...table.tHead.rows[0].cells];
  headerCells.forEach((headerCell, columnIndex) => {
    const button = document.createElement("button");
    button.append(...headerCell.childNodes);
    headerCell.append(button);
    button.addEventListener("click", () => {
      const rows = [...table.tBodies[0].rows];
      const isNumeric = rows.some((row) => "value" in row.cells[columnIndex].dataset);
      const previousOrder = headerCell.getAttribute("aria-sort");
      const sign = (previousOrder ? previousOrder === "ascending" : isNumeric) ? -1 : 1;
      rows.sort((leftRow, rightRow) => {
        const left = leftRow.cells[columnIndex];
        const right = rightRow.cells[columnIndex];
        if (!isNumeric) return sign * left.textContent.localeCompare(right.textContent, "en", { numeric: true });
        const missingOrder = ("value" in right.dataset) - ("value" in left.dataset);
        return missingOrder || sign * (left.dataset.value - right.dataset.value) || 0;
      });
      headerCells.forEach((cell) => cell.removeAttribute("aria-sort"));
      headerCell.setAttribute("aria-sort", sign < 0 ? "descending" : "ascending");
      table.tBodies[0].append(...rows);
    });
  });
}
