// A saved chart gets its title and legend, which the page holds in a template.
for (const button of document.querySelectorAll("figure button")) {
  button.hidden = false;
  button.addEventListener("click", () => {
    const figure = button.closest("figure");
    const frame = figure.querySelector("template").content.firstElementChild.cloneNode(true);
    frame.lastElementChild.append(figure.querySelector(".plot svg").cloneNode(true));
    const file = new Blob([new XMLSerializer().serializeToString(frame)], { type: "image/svg+xml" });
    Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: button.value }).click();
  });
}

// Paper cannot be unfolded.
addEventListener("beforeprint", () => document.querySelectorAll("details").forEach((part) => (part.open = true)));
