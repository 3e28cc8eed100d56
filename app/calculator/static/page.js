// Submits the form without a navigation: a browser cannot go Back to an uncached POST response.
// Pages are kept in memory only. A history entry holds a random key, because browsers write its state to disk.
const pagesByKey = new Map();
const initialPage = document.documentElement.outerHTML;
let pendingRequest;

function showPage(html) {
  const page = new DOMParser().parseFromString(html, "text/html");
  document.title = page.title;
  document.querySelector("main").replaceWith(page.querySelector("main"));
  const target = document.querySelector("#result, [aria-invalid]");
  target?.focus({ preventScroll: true });
  target?.scrollIntoView({ block: target.id === "result" ? "start" : "center" });
}

// Hides the result, so that it is never shown with values that it was not computed from.
function showStatus(message) {
  document.getElementById("result")?.setAttribute("hidden", "");
  Object.assign(document.getElementById("status"), { hidden: false, textContent: message });
}

document.addEventListener("input", () => {
  pendingRequest?.abort();
  if (pendingRequest || document.getElementById("result")) {
    showStatus("The form has changed. Press Calculate for the new risk.");
  }
});

document.addEventListener("submit", async (event) => {
  event.preventDefault();
  pendingRequest?.abort();
  const { signal } = (pendingRequest = new AbortController());
  const body = new URLSearchParams(new FormData(event.target));
  showStatus("Calculating…");
  try {
    const response = await fetch(location.origin + location.pathname, { method: "POST", body, signal });
    if (response.redirected || ![200, 422].includes(response.status)) {
      showStatus(`No risk was calculated (HTTP status ${response.status}). Reload the page.`);
      return;
    }
    const key = Math.random();
    pagesByKey.set(key, await response.text());
    history.pushState(key, "");
    showPage(pagesByKey.get(key));
  } catch {
    if (!signal.aborted) showStatus("No risk was calculated: the server did not respond. Press Calculate to retry.");
  } finally {
    if (!signal.aborted) pendingRequest = undefined;
  }
});

addEventListener("popstate", ({ state }) => {
  pendingRequest?.abort();
  pendingRequest = undefined;
  showPage(pagesByKey.get(state) ?? initialPage);
});
