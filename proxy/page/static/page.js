// The page works without this. It adds the refresh in place, busy buttons, and arrow keys in a strip of ticks.
"use strict";

const FIRST_PAUSE = 1000; // what an action has set off is often over by then
const PAUSE = 3000;
const PATIENCE = 10000;
// The reader, not the server, has the say in these.
const READERS_OWN = ["open", "tabindex", "aria-busy"];

// Not `node.id`, which in a form is its field of that name.
function idOf(node) {
  return node?.getAttribute?.("id");
}

function isEdited(field) {
  if (field.type === "checkbox") return field.checked !== field.defaultChecked;
  return field.type !== "hidden" && field.value !== field.defaultValue;
}

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

function isInUse(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return isSelected(node);
  const fields = node.matches("input") ? [node] : [...node.querySelectorAll("input")];
  return node.contains(document.activeElement) || isSelected(node) || fields.some(isEdited);
}

function update(old, fresh) {
  // The page keeps its mark, by which the console knows a form that is sent twice.
  if (old.isEqualNode(fresh) || old.matches?.("input[name=page]")) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (!isSelected(old)) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.matches("select") && (old === document.activeElement || old.selectedIndex > 0)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (READERS_OWN.includes(name) || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }

  const named = new Map([...old.children].map((child) => [idOf(child), child]));
  let next = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    const twin = idOf(child) ? named.get(idOf(child)) : !idOf(next) && next?.nodeName === child.nodeName && next;
    if (!twin || twin.parentNode !== old) {
      old.insertBefore(child, next);
      continue;
    }
    // A twin that has been passed was in use, and stays where it is.
    if (next && !(next.compareDocumentPosition(twin) & Node.DOCUMENT_POSITION_PRECEDING)) {
      while (next !== twin) next = drop(next);
      next = twin.nextSibling;
    }
    update(twin, child);
  }
  while (next) next = drop(next);
}

// What the reader is working in stays, marked as over, until they leave it.
function drop(node) {
  const next = node.nextSibling;
  if (!isInUse(node)) node.remove();
  else node.classList?.add("over");
  return next;
}

async function refresh() {
  const stale = document.getElementById("stale");
  try {
    const url = location.origin + location.pathname + location.search;
    const answer = await fetch(url, { headers: { "Page-Refresh": "1" }, signal: AbortSignal.timeout(PATIENCE) });
    if (answer.status === 401) {
      stale.hidden = false;
      return; // or the browser would ask for the token again and again
    }
    const fresh = new DOMParser().parseFromString(await answer.text(), "text/html");
    for (const part of ["#pulse", "main", "title"]) {
      update(document.querySelector(part), fresh.querySelector(part));
    }
    const [banner, news] = [document, fresh].map((page) => page.getElementById("outcome"));
    if (banner && news) update(banner, news);
    document.querySelectorAll(".strip").forEach(rove);
    stale.hidden = true;
    if (!("refreshes" in fresh.body.dataset)) return;
  } catch {
    stale.hidden = false;
    document.title = "No answer · duckbrain-proxy";
  }
  setTimeout(refresh, PAUSE);
}

// A strip is one stop for the Tab key: the tick that last had the focus, or else the latest.
function rove(strip) {
  const ticks = [...strip.querySelectorAll("a")];
  const stop =
    ticks.find((tick) => tick === document.activeElement) ?? strip.querySelector("[tabindex='0']") ?? ticks.at(-1);
  for (const tick of ticks) tick.tabIndex = tick === stop ? 0 : -1;
}

document.addEventListener("keydown", (event) => {
  const strip = event.target.closest(".strip");
  if (!strip || event.altKey || event.ctrlKey || event.metaKey) return;
  const ticks = [...strip.querySelectorAll("a")];
  const at = ticks.indexOf(event.target);
  const row = getComputedStyle(strip).gridTemplateColumns.split(" ").length;
  const moves = { ArrowLeft: at - 1, ArrowRight: at + 1, ArrowUp: at - row, ArrowDown: at + row };
  const to = ticks[{ ...moves, Home: 0, End: ticks.length - 1 }[event.key]];
  if (!to) return;
  event.preventDefault();
  to.focus();
  rove(strip);
});

// A button is busy until the next page has come.
document.addEventListener("submit", (event) => event.submitter?.setAttribute("aria-busy", "true"));
document.addEventListener("click", (event) => {
  const link = event.target.closest("a.button");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  if ("back" in link.dataset && history.length > 1) {
    event.preventDefault();
    history.back(); // unlike the link, this brings back what was typed and ticked
  } else if (!link.hash) link.setAttribute("aria-busy", "true");
});
addEventListener("pageshow", () => {
  for (const button of document.querySelectorAll("[aria-busy]")) button.removeAttribute("aria-busy");
});

document.querySelectorAll(".strip").forEach(rove);
if ("refreshes" in document.body.dataset) setTimeout(refresh, FIRST_PAUSE);
