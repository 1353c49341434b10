// The frame around every page: navigation, the choice of virtual host, the theme, and logging out.

import { logOut } from "./api.js";
import { h, update } from "./dom.js";
import { staleness, stopPolling } from "./polling.js";
import { route, sections } from "./router.js";
import { chooseScope, session } from "./session.js";
import { listenForShortcuts } from "./shortcuts.js";
import { toggleTheme } from "./theme.js";
import { iconButton } from "./widgets/button.js";
import { brand, icon } from "./widgets/icon.js";
import { toasts } from "./widgets/toast.js";

const navigation = h("nav", { "aria-label": "Sections" });
const main = h("main", { tabindex: -1 });
const scope = h("select", {
  "aria-label": "Show virtual host",
  onchange() {
    chooseScope(scope.value);
    showPage();
  },
});

export function showShell() {
  const account = h(
    "footer",
    {},
    h("span", { class: "account" }, session.user.name),
    iconButton("theme", "Switch between light and dark", toggleTheme),
    iconButton("leave", "Log out", logOut),
  );
  document.body.replaceChildren(
    h("button", { class: "skip", onclick: () => main.focus() }, "Skip to the page"),
    h("aside", {}, brand(), scope, navigation, account),
    main,
    toasts,
  );
  showScopes();
  showPage();
  listenForShortcuts();
  addEventListener("sessionchange", showScopes);
  addEventListener("hashchange", () => {
    for (const dialog of document.querySelectorAll("dialog")) dialog.close();
    showPage();
    scrollTo(0, 0);
    main.focus({ preventScroll: true });
  });
}

function showScopes() {
  const options = ["", ...session.virtualHosts].map((name) =>
    h("option", { value: name }, name || "All virtual hosts"),
  );
  scope.replaceChildren(...options);
  scope.value = session.scope;
}

function showPage() {
  stopPolling();
  const { section, content } = route();
  const links = sections().map(({ id, title }) =>
    h("a", { href: `#/${id}`, "aria-current": id === section?.id && "page" }, icon(id), title),
  );
  update(navigation, ...links);
  main.replaceChildren(staleness, h("div", { class: "stack" }, ...content));
  document.title = `${main.querySelector("h1")?.textContent} · Ackord`;
}
