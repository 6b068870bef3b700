// Saving a plot. It carries its own styles, so the element is the file.

for (const link of document.querySelectorAll("figure a[download]")) {
  link.addEventListener("click", () => {
    link.href = `data:image/svg+xml,${encodeURIComponent(new XMLSerializer().serializeToString(link.closest("figure").querySelector("svg")))}`;
  });
}
