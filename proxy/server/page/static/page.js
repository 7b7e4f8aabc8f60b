// Refreshes the page in place. Only what has changed is touched, so scroll, focus and selection stay.
"use strict";

const PAUSE = 5000;
const PATIENCE = 10000;

function isAlike(old, fresh) {
  return old.nodeName === fresh.nodeName && old.id === fresh.id;
}

function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) old.setAttribute(name, value);

  let next = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    const namesake = child.id && document.getElementById(child.id);
    if (namesake && namesake.parentNode === old) while (next !== namesake) next = drop(next);
    if (next && isAlike(next, child)) {
      update(next, child);
      next = next.nextSibling;
    } else {
      old.insertBefore(child, next);
    }
  }
  while (next) next = drop(next);
}

function drop(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

async function refresh() {
  const stale = document.getElementById("stale");
  try {
    const url = location.origin + location.pathname + location.search;
    const answer = await fetch(url, { signal: AbortSignal.timeout(PATIENCE) });
    const fresh = new DOMParser().parseFromString(await answer.text(), "text/html");
    for (const part of ["#as-of", "main", "title"]) {
      update(document.querySelector(part), fresh.querySelector(part));
    }
    stale.hidden = true;
    if (answer.status === 401) return; // or the browser would ask for the token again and again
  } catch {
    stale.hidden = false;
    document.title = "No answer · duckbrain-proxy";
  }
  setTimeout(refresh, PAUSE);
}

setTimeout(refresh, PAUSE);
