// Loads HTML fragments that the server has rendered and escaped.

import { drawCharts } from "./charts.js";

const pendingRequests = new WeakMap(); // target element -> AbortController of its pending request

/** An error whose message is shown to the user. */
export class UserError extends Error {}

/** Empty `target` and abort its pending request. */
export function clearFragment(target) {
  pendingRequests.get(target)?.abort();
  target.replaceChildren();
  target.ariaBusy = "false";
}

export function showError(target, ...content) {
  const alertElement = Object.assign(document.createElement("p"), { className: "alert fail", role: "alert" });
  alertElement.append(...content);
  clearFragment(target);
  target.append(alertElement);
}

/** Fetch `url` into `target`. `request` is the fetch options, or a promise of them. */
export async function loadFragment(target, url, request) {
  clearFragment(target);
  const controller = new AbortController();
  const { signal } = controller;
  pendingRequests.set(target, controller);
  target.ariaBusy = "true";
  try {
    const response = await fetch(url, { ...(await request), signal });
    const text = await response.text();
    if (signal.aborted) return;
    if (!response.ok) return showError(target, ...describeErrorResponse(response, text));
    target.innerHTML = text;
    target.ariaBusy = "false";
    drawCharts(target);
  } catch (error) {
    if (!signal.aborted) showError(target, error instanceof UserError ? error.message : "The service could not be reached.");
  }
}

function describeErrorResponse(response, text) {
  if (response.status === 401) return ["Your session has expired. ", createSignInLink()];
  if (response.headers.get("content-type") === "application/problem+json") return [JSON.parse(text).detail];
  return [`The request failed with HTTP ${response.status} before it reached evalsvc.`];
}

function createSignInLink() {
  const url = new URL("../sign-in", import.meta.url);
  url.searchParams.set("next", location.pathname + location.search);
  return Object.assign(document.createElement("a"), { href: url, textContent: "Sign in" });
}

for (const target of document.querySelectorAll("[data-fragment-url]")) loadFragment(target, target.dataset.fragmentUrl);
