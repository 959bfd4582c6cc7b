"use strict";

const words = new Intl.Collator("en", { numeric: true });

// Numbers come before text, and an absent value is last in either direction.
function compare(a, b, sign) {
  const absent = ("absent" in a.dataset) - ("absent" in b.dataset);
  if (absent) return absent;
  const [x, y] = [a.dataset.order, b.dataset.order];
  if (x !== undefined && y !== undefined) return sign * (Number(x) - Number(y));
  return (x === undefined) - (y === undefined) || sign * words.compare(a.textContent, b.textContent);
}

for (const table of document.querySelectorAll("table.sortable")) {
  const headings = [...table.tHead.lastElementChild.cells];
  const body = table.tBodies[0];
  if (body.rows.length < 2) continue;
  headings.forEach((heading, column) => {
    const button = document.createElement("button");
    const label = document.createElement("span");
    label.append(...heading.childNodes);
    button.append(label);
    heading.append(button);
    button.addEventListener("click", () => {
      const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      for (const each of headings) each.removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      body.append(...[...body.rows].sort((a, b) => compare(a.cells[column], b.cells[column], sign)));
    });
  });
}

// A link to something that is folded away unfolds it, and takes the keyboard there.
function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  if (!target?.matches("details")) return false;
  for (let each = target; each; each = each.parentElement.closest("details")) each.open = true;
  target.scrollIntoView();
  target.querySelector("summary").focus({ preventScroll: true });
  return true;
}

addEventListener("hashchange", () => reveal(location.hash));
document.addEventListener("click", (event) => {
  const hash = event.target.closest("a")?.getAttribute("href");
  if (hash === location.hash && reveal(hash)) event.preventDefault();
});
reveal(location.hash);
