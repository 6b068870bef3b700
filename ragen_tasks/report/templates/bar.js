// The browser must not scroll what has the focus, or what a link names, to under the bar of tasks.

function clearTheBar() {
  document.documentElement.style.setProperty("--below-the-bar", `${document.querySelector("nav").offsetHeight + 8}px`);
}

clearTheBar();
window.addEventListener("resize", clearTheBar);
