// Groups, filtered, with their episodes side by side.

const PAGE = 10, filters = byId("filters"), signed = (number) => (number > 0 ? "+" : "") + short(number);
const ORDERS = {
  newest: (a, b) => b.step - a.step,
  oldest: (a, b) => a.step - b.step,
  highest: (a, b) => (b.reward ?? -1e99) - (a.reward ?? -1e99),
  lowest: (a, b) => (a.reward ?? 1e99) - (b.reward ?? 1e99),
};
let matching = [];

// An image stands in a prompt as its number between two marks.
function block(kind, label, text, images = []) {
  const node = (piece, n) => {
    if (n % 2 === 0) return piece;
    if (piece[0] === "<") return html("span", { class: "control" }, piece);
    const src = images[Number(piece.slice(1, -1))];
    return src ? html("img", { src, alt: "[image]" }) : "[image]";
  };
  return html("pre", { class: kind, "data-label": label }, text.split(/(<[|｜][^<>\s]{1,40}[|｜]>|\ufffc\d+\ufffc)/).map(node));
}

function turnBlocks(turn, n, turns, images) {
  const isResult = n > 0 && turns[n - 1].calls && !turn.fork;
  return [
    turn.told && block(isResult ? "result" : "told", isResult ? "tool result" : turn.fork ? "new prompt" : "prompt", turn.told, images),
    turn.reasoning && block("reasoning", "reasoning", turn.reasoning),
    block("said", `reply${turns.length > 1 ? ` ${n + 1}` : ""}${turn.cut ? ", cut" : ""}`, turn.text ?? ""),
    ...(turn.calls ?? []).map((call) => block("call", "tool call", call)),
  ];
}

function episodeCard({ role, reward, advantage, notes, turns }, images) {
  const tone = advantage > 0 ? "good" : advantage < 0 ? "bad" : "";
  return html("div", { class: "episode" },
    html("h3", {}, role && html("span", { class: "role" }, role), html("span", {}, `reward ${short(reward)}`),
      html("span", { class: `advantage ${tone}` }, `advantage ${signed(advantage)}`)),
    html("div", { class: "faint" }, notes.join(" · ")),
    turns.flatMap((turn, n) => turnBlocks(turn, n, turns, images)));
}

function groupCard(group) {
  const reward = group.reward === undefined ? "" : ` · mean reward ${short(group.reward)}`;
  return html("details", { class: "group", open: "" },
    html("summary", {}, html("b", {}, `Step ${group.step} · ${group.env}`), ` · ${group.fate}${reward} `,
      html("span", { class: "faint" }, group.id)),
    html("div", { class: "faint" }, group.row),
    group.reason && block("told", "reason", group.reason),
    group.prompt && block("told", "prompt", group.prompt, group.images),
    html("div", { class: "episodes" }, group.episodes.map((episode) => episodeCard(episode, group.images))),
    group.hidden > 0 && html("div", { class: "faint" }, `And ${group.hidden} more episodes.`));
}

function textOf(group) {
  const turns = group.episodes.flatMap((episode) => episode.turns);
  const texts = [group.row, group.reason, group.prompt, ...turns.flatMap((t) => [t.told, t.reasoning, t.text])];
  return (group.searched ??= texts.join("\n").toLowerCase());
}

function showMore() {
  const shown = byId("groups").childElementCount;
  const cards = matching.slice(shown, shown + PAGE).map(groupCard);
  byId("groups").append(...cards);
  // The question is at a long prompt's end.
  for (const prompt of cards.flatMap((card) => [...card.querySelectorAll(".told")])) prompt.scrollTop = 1e6;
  byId("more").hidden = shown + PAGE >= matching.length;
}

function applyFilters() {
  const asked = Object.fromEntries(new FormData(filters));
  const within = (value, low, high) => (low === "" || value >= Number(low)) && (high === "" || value <= Number(high));
  matching = run.groups.filter((group) =>
    ["env", "fate"].every((key) => !asked[key] || group[key] === asked[key]) &&
    within(group.step, asked.first, asked.last) && within(group.reward, asked.least, asked.most) &&
    (!asked.text || textOf(group).includes(asked.text.toLowerCase()))).sort(ORDERS[asked.order]);
  const sample = run.groups.length < run.kept ? `, spread over the ${run.kept} that the run keeps` : "";
  byId("count").replaceChildren(`${matching.length} of ${run.groups.length} groups${sample}.`);
  byId("groups").replaceChildren();
  showMore();
}

for (const key of ["env", "fate"]) {
  const values = [...new Set(run.groups.map((group) => group[key]))].sort();
  filters.elements[key].append(...values.map((value) => html("option", {}, value)));
}
filters.addEventListener("input", applyFilters);
filters.addEventListener("submit", (event) => event.preventDefault());
byId("more").addEventListener("click", showMore);
applyFilters();
