// Starts the console: the login form, or the page that the address names.

import { forgetToken, hasToken } from "./api.js";
import { h } from "./dom.js";
import { reasonOf } from "./format.js";
import { loginPage } from "./pages/login.js";
import { loadSession } from "./session.js";
import { showShell } from "./shell.js";
import { applyTheme } from "./theme.js";
import { button } from "./widgets/button.js";

async function enter() {
  try {
    await loadSession();
    showShell();
  } catch (error) {
    const failure = h("p", { class: "notice danger", role: "alert" }, reasonOf(error));
    document.body.replaceChildren(h("main", { class: "login" }, failure, button("Log in again", forgetToken)));
  }
}

applyTheme();
if (hasToken()) {
  enter();
} else {
  document.body.replaceChildren(loginPage(enter));
  document.querySelector("input")?.focus();
}
