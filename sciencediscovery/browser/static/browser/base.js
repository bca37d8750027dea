// Every page works without this file. It adds the theme switch, copy buttons, keys and live updates.
"use strict";

const root = document.documentElement;
if (localStorage.theme) root.dataset.scheme = localStorage.theme;

function switchTheme() {
  const isDark = root.dataset.scheme ? root.dataset.scheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.scheme = localStorage.theme = isDark ? "light" : "dark";
}

// Not navigator.clipboard, which a server on plain HTTP does not get.
function copy(button) {
  getSelection().selectAllChildren(button.previousElementSibling);
  button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

addEventListener("click", ({ target }) => {
  if (target.matches("[data-theme]")) switchTheme();
  if (target.matches("[data-copy]")) copy(target);
  for (const menu of document.querySelectorAll(".menu[open]")) menu.open = menu.contains(target);
});

// data-key="j ArrowRight" follows a link, or focuses a field.
addEventListener("keydown", (event) => {
  if (event.key === "Escape") for (const menu of document.querySelectorAll(".menu[open]")) menu.open = false;
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input:not([type=checkbox]), select, textarea")) return;
  const bound = [...document.querySelectorAll("[data-key]")].find((it) => it.dataset.key.split(" ").includes(event.key));
  if (!bound) return;
  event.preventDefault();
  if (bound.matches("input")) bound.focus();
  else bound.click();
});

// An element with an id and data-live is fetched again for as long as it comes back with that attribute.
async function refresh() {
  const live = [...document.querySelectorAll("[data-live]")];
  if (!live.length) return;
  const isBusy = document.hidden || !getSelection().isCollapsed;
  const response = isBusy ? null : await fetch(location.href).catch(() => null);
  if (response?.ok) {
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    for (const old of live) {
      const next = fresh.getElementById(old.id);
      if (!next || next.isEqualNode(old)) continue;
      const focused = old.contains(document.activeElement) && document.activeElement.getAttribute("href");
      old.replaceWith(next);
      if (focused) next.querySelector(`[href="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
    }
  }
  setTimeout(refresh, 2000);
}
addEventListener("DOMContentLoaded", () => setTimeout(refresh, 2000));
