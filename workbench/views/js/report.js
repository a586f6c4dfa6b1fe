// The report's entry. Without scripts, or if this fails, the figure and the tables stay on show.
import { enableCopying } from "./dom.js";
import { explore } from "./explorer.js";

enableCopying();
addEventListener("beforeprint", () => {
  const folded = document.querySelectorAll("details:not([open], .wb-layers details)");
  const unfold = (open) => folded.forEach((details) => (details.open = open));
  unfold(true);
  addEventListener("afterprint", () => unfold(false), { once: true });
});
document.body.classList.add("wb-scripted");
const embedded = JSON.parse(document.getElementById("wb-data").textContent);
if (embedded) {
  explore(document.getElementById("wb-explorer"), embedded);
  document.body.classList.add("wb-explored");
}
