// Light or dark: the system's choice, unless the user has switched away from it.

const THEME = "ackord-theme";

export function applyTheme() {
  document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "";
}

export function toggleTheme() {
  if (localStorage.getItem(THEME) === opposite()) localStorage.removeItem(THEME);
  else localStorage.setItem(THEME, opposite());
  applyTheme();
}

function opposite() {
  return matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
}
