// Every page works without this file. It adds the theme switch, copy buttons, keys and live updates.
"use strict";

const root = document.documentElement;
if (localStorage.theme) root.dataset.scheme = localStorage.theme;

function switchTheme() {
  const isDark = root.dataset.scheme ? root.dataset.scheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.scheme = localStorage.theme = isDark ? "light" : "dark";
}

// Browsers withhold navigator.clipboard from pages served over plain HTTP, so this uses execCommand.
function copy(button) {
  getSelection().selectAllChildren(button.previousElementSibling);
  button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

addEventListener("click", ({ target }) => {
  if (target.matches("[data-theme]")) switchTheme();
  if (target.matches("[data-copy]")) copy(target);
  if (target.matches("[data-whole]")) target.search = location.search + "&whole";
  for (const menu of document.querySelectorAll(".menu[open]")) menu.open = menu.contains(target);
});

// The second half of a double click can land on the next page. It must not press a button that nobody has read.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("form[method=post] button")) event.preventDefault();
});

// An impatient second click does not send a form again.
addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  if (form.dataset.sent) event.preventDefault();
  form.dataset.sent = "yes";
  setTimeout(() => delete form.dataset.sent, 3000);
});

// The Compare button is enabled when exactly two runs are ticked.
function countTicks() {
  const form = document.querySelector("[data-ticks]");
  if (form) document.querySelector(`button[form=${form.id}]`).disabled = form.querySelectorAll(":checked").length !== 2;
}
addEventListener("pageshow", countTicks);
addEventListener("change", ({ target }) => {
  countTicks();
  if (target.matches("[data-submit] select")) target.form.submit();
});

// In a list, j and k move from row to row.
function stepThroughRows(step) {
  const rows = [...document.querySelectorAll("[data-row]")];
  const at = rows.findIndex((link) => link.closest("tr").contains(document.activeElement));
  rows[Math.max(at + step, 0)]?.focus();
}

// data-key="j ArrowRight" follows a link, or focuses a field.
addEventListener("keydown", (event) => {
  if (event.key === "Escape") for (const menu of document.querySelectorAll(".menu[open]")) menu.open = false;
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input:not([type=checkbox]), select, textarea")) return;
  const bound = [...document.querySelectorAll("[data-key]")].find((it) => it.dataset.key.split(" ").includes(event.key));
  if (!bound) {
    // On a page with data-steps, j and k are kept for moving between turns.
    if ("jk".includes(event.key) && !document.querySelector("[data-steps]")) stepThroughRows(event.key === "j" ? 1 : -1);
    return;
  }
  event.preventDefault();
  if (bound.matches("input")) bound.focus();
  else bound.click();
});

async function fetchPage(url) {
  const response = await fetch(url).catch(() => null);
  if (!response?.ok) return null;
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

// The server searches a file's history a range of turns at a time. Fetch older ranges until there are 30 rows or no more.
async function loadOlderHistory() {
  const link = document.querySelector("[data-further]");
  if (!link || link.closest("tbody").rows.length >= 30) return;
  const older = await fetchPage(link.href);
  if (!older?.querySelector("#history")) return;
  link.closest("tr").replaceWith(...older.querySelectorAll("#history > tr"));
  loadOlderHistory();
}
addEventListener("DOMContentLoaded", loadOlderHistory);

// An element with an id and data-live is fetched again for as long as it comes back with that attribute.
async function refresh() {
  const live = [...document.querySelectorAll("[data-live]")];
  if (!live.length) return;
  const isBusy = document.hidden || !getSelection().isCollapsed;
  const fresh = isBusy ? null : await fetchPage(location.href);
  if (fresh) {
    for (const old of live) {
      const next = fresh.getElementById(old.id);
      if (!next) continue;
      const folds = next.querySelectorAll("details");
      old.querySelectorAll("details").forEach((fold, at) => folds[at]?.toggleAttribute("open", fold.open));
      if (next.isEqualNode(old)) continue;
      const focused = old.contains(document.activeElement) && document.activeElement.getAttribute("href");
      old.replaceWith(next);
      if (focused) next.querySelector(`[href="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
    }
  }
  setTimeout(refresh, 2000);
}
addEventListener("DOMContentLoaded", () => setTimeout(refresh, 2000));
