// The login form.

import { logIn, Refusal } from "../api.js";
import { h } from "../dom.js";
import { form, input } from "../widgets/form.js";
import { brand } from "../widgets/icon.js";

/** @param {() => Promise<void>} enter */
export function loginPage(enter) {
  /** @param {Record<string, string>} values */
  async function submit({ username, password }) {
    await logIn(username, password).catch((error) => {
      const isWrong = error instanceof Refusal && error.message === "Not_Authorized";
      throw isWrong ? new Error("The user name or the password is wrong.") : error;
    });
    await enter();
  }
  const fields = [
    input("User name", "username", { required: true, autocomplete: "username" }),
    input("Password", "password", { required: true, type: "password", autocomplete: "current-password" }),
  ];
  const entry = form(submit, fields, [h("button", { class: "primary" }, "Log in")]);
  return h(
    "main",
    { class: "login" },
    brand(),
    h("section", { class: "card" }, h("h1", {}, "Log in to the broker"), entry),
  );
}
