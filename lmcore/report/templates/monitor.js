// The monitor works without this. It keeps pages current, fills searches, and shares one login with Prefect.
"use strict";

const PREFECT_PASSWORD = "prefect-password"; // where Prefect's pages keep it, in base64
const SERVER_TIME_SHARE = 0.02; // so that watching a training takes no more of a core than this
const main = document.querySelector("main");
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

async function fetchPage(address) {
  const response = await fetch(address, { headers: { Accept: "text/html" } });
  if (response.status === 401) location.reload();
  if (!response.ok) throw new Error(response.statusText);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

// Change only what differs, so that focus, selection and scrolling stay.
function morph(node, wanted) {
  if (node.isEqualNode(wanted)) return;
  if (node.nodeName !== wanted.nodeName || node.nodeType !== Node.ELEMENT_NODE) return node.replaceWith(wanted);
  for (const name of node.getAttributeNames()) {
    if (name !== "open" && !wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  const children = [...node.childNodes];
  const wantedChildren = [...wanted.childNodes];
  wantedChildren.forEach((child, index) => (children[index] ? morph(children[index], child) : node.append(child)));
  children.slice(wantedChildren.length).forEach((child) => child.remove());
}

async function keepCurrent() {
  let took = 0;
  while (main.dataset.refresh) {
    await sleep(Math.max(1000 * main.dataset.refresh, Math.min(took / SERVER_TIME_SHARE, 20000)));
    if (document.hidden) continue;
    const started = performance.now();
    try {
      const page = await fetchPage(location.href);
      took = performance.now() - started;
      document.title = page.title;
      morph(main, page.querySelector("main"));
    } catch {
      document.getElementById("offline").hidden = false;
    }
  }
}

async function fillDocuments() {
  const documents = document.getElementById("documents");
  for (let link; (link = document.querySelector("[data-more]")); ) {
    const page = await fetchPage(link.dataset.more);
    documents.append(...page.getElementById("documents").children);
    documents.hidden = !documents.children.length;
    document.getElementById("after").replaceWith(page.getElementById("after"));
  }
}

function shareLogin() {
  document.getElementById("logout")?.addEventListener("submit", () => localStorage.removeItem(PREFECT_PASSWORD));
  const form = document.getElementById("login");
  if (!form) return;
  if ("refused" in form.dataset) localStorage.removeItem(PREFECT_PASSWORD);
  form.addEventListener("submit", () => localStorage.setItem(PREFECT_PASSWORD, btoa(form.password.value.trim())));
  const known = localStorage.getItem(PREFECT_PASSWORD);
  // Not twice running, or a browser that keeps no cookies would loop.
  if (known && Date.now() - Number(sessionStorage.getItem("signed-in-at")) > 3000) {
    sessionStorage.setItem("signed-in-at", Date.now());
    form.password.value = atob(known);
    form.submit();
  }
}

for (const select of document.querySelectorAll(".filters select")) {
  // With a mouse only, since each arrow key changes a list too.
  select.addEventListener("pointerdown", () => (select.onchange = () => select.form.submit()));
  select.addEventListener("keydown", () => (select.onchange = null));
}
keepCurrent();
fillDocuments().catch(() => (document.getElementById("offline").hidden = false));
shareLogin();
