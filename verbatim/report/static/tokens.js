// One episode's tokens, and a cursor that reads out their log-probs. tokens.py says what a piece is.

let replyTokens = []; // For each sampled token that is shown: its element, turn, place in the reply and log-prob.
let cursor = -1;

function pieceText(run, piece) {
  const text = typeof piece === "string" ? piece : run.tokens[piece] || "∅";
  return text.replaceAll("\n", "↵\n");
}

function promptToken(run, piece) {
  if (!Array.isArray(piece)) return make("span", { className: "token" }, pieceText(run, piece));
  const [id, count] = piece;
  return make("span", { className: "token repeats" }, `${pieceText(run, id)} × ${count}`);
}

// `underline` is "trained", "untrained", or empty where the run has not recorded which.
function replyToken(text, logprob, underline) {
  const className = `token reply ${underline}`;
  const style = `background: rgba(249, 115, 22, ${0.85 * (1 - Math.exp(logprob / 2))})`;
  const token = make("span", { className, style, title: `log-prob ${asText(logprob)}` });
  token.textContent = text;
  return token;
}

function turnElement(run, turn, turnIndex, gradient) {
  const underline = turn.trained ? { yes: "trained", no: "untrained", "?": "" }[gradient.word] : "untrained";
  const reply = turn.reply_pieces.map((piece, place) => {
    const logprob = turn.logprobs[place];
    const element = replyToken(pieceText(run, piece), logprob, underline);
    replyTokens.push({ element, turnIndex, place, logprob });
    return element;
  });
  const rewrite = `History rewritten: ${turn.dropped} tokens are gone, and this turn goes on from token ${turn.kept}.`;
  const origin = turn.given ? "given by a restart" : "sampled";
  const facts = [`turn ${turnIndex + 1}`, turn.role, `${reply.length} ${origin}`, `ended by ${turn.finish}`];
  return make(
    "div",
    { className: "turn" },
    note(facts.filter(Boolean).join(" · ")),
    turn.rewritten ? make("div", { className: "rewrite" }, rewrite) : [],
    make("div", { className: "ids" }, turn.prompt_pieces.map((piece) => promptToken(run, piece)), reply),
  );
}

function clearTokens() {
  replyTokens = [];
  cursor = -1;
  for (const id of ["key", "tokens", "readout"]) byId(id).replaceChildren();
}

function showTokens(run, episode, gradient) {
  clearTokens();
  const shades = [0, -1, -3, -8].map((logprob) => replyToken(`\u00a0${logprob}\u00a0`, logprob, ""));
  byId("key").append(
    make("div", { id: "use" }, make("b", {}, gradient.text)),
    "Grey is prompt. Sampled tokens, by log-prob: ",
    ...shades,
    ". A ",
    replyToken("solid underline", 0, "trained"),
    " marks the trained turns of an episode that gave a gradient, and a ",
    replyToken("dotted one", 0, "untrained"),
    " turns that gave none.",
  );
  byId("tokens").append(...episode.turns.map((turn, index) => turnElement(run, turn, index, gradient)));
  byId("tokens").scrollTop = 0;
  const keys = "Click a token for its log-prob. ← → move by token, ↑ ↓ by turn, and L to the least likely.";
  byId("readout").append(note(keys));
  if (!replyTokens.length) return;
  replyTokens[leastLikely()].element.classList.add("least");
  byId("key").append(" The least likely has a dashed frame.");
}

function leastLikely() {
  return replyTokens.reduce((least, token, index) => (token.logprob < replyTokens[least].logprob ? index : least), 0);
}

function moveCursor(index) {
  const token = replyTokens[index];
  if (!token) return;
  replyTokens[cursor]?.element.classList.remove("current");
  cursor = index;
  token.element.classList.add("current");
  token.element.scrollIntoView({ block: "nearest" });
  const text = token.element.textContent;
  const name = text ? `“${text}”` : "part of a character";
  const where = `Turn ${token.turnIndex + 1}, token ${token.place + 1}`;
  const least = token.element.classList.contains("least") ? ", the least likely" : "";
  byId("readout").textContent = `${where}, ${name}${least}: log-prob ${asText(token.logprob)}`;
}

byId("tokens").onclick = (event) => moveCursor(replyTokens.findIndex((token) => token.element === event.target));
byId("tokens").onkeydown = (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey) return; // Alt and the left key is Back.
  const targets = {
    ArrowRight: cursor + 1,
    ArrowLeft: cursor - 1,
    ArrowDown: replyTokens.findIndex((token, index) => token.place === 0 && index > cursor),
    ArrowUp: replyTokens.findLastIndex((token, index) => token.place === 0 && index < cursor),
    l: leastLikely(),
    L: leastLikely(),
    Home: 0,
    End: replyTokens.length - 1,
  };
  if (!replyTokens[targets[event.key]]) return; // Past either end, the key scrolls as usual.
  event.preventDefault();
  moveCursor(targets[event.key]);
};
