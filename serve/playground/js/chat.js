// The conversation. A request is built from the turns on screen, so the two cannot differ.

const [chat, box, choice] = ["chat", "message", "choice"].map(byId);
const chatScroll = new Autoscroll(chat);
const turns = []; // each has a `node` on screen, and the `messages` that it stands for
let running = null; // the AbortController of the reply that is being written
let takenBack = null; // the last question and reply, if the reply ended before it said anything

/** Sends the conversation, with a new question or with only the results of the last calls. */
async function ask(question) {
  const [previous, reply, chosen] = [turns.at(-1), new Reply(), choice.value];
  const asked = question ? [questionTurn(question)] : [];
  takenBack?.reply.node.remove();
  takenBack = null;
  previous?.callList.close();
  chat.append(...asked.map((turn) => turn.node), reply.node);
  chatScroll.toEnd();

  const { signal } = setRunning(new AbortController());
  let failure = null;
  try {
    const body = requestBody([...turns, ...asked].flatMap((turn) => turn.messages));
    for await (const chunk of streamChat(body, signal)) {
      reply.add(chunk);
      chatScroll.update();
    }
  } catch (error) {
    failure = error;
  }
  if (!reply.node.isConnected) return; // a new chat has begun

  if (failure) reply.interrupt(signal.aborted ? "Stopped." : failure.message, { isFault: !signal.aborted });
  if (failure && reply.isEmpty) {
    asked[0]?.node.remove();
    box.value = [question, box.value].filter(Boolean).join("\n");
    takenBack = { question, reply };
  } else {
    turns.push(...asked, reply);
  }
  // A choice that stayed forced would make the model answer each result with another call.
  if (reply.callList.calls.length && choice.value === chosen) choice.value = "auto";
  setRunning(null);
  offerResults();
  chatScroll.update();
}

function questionTurn(content) {
  return { node: element("p", content, { className: "question" }), messages: [{ role: "user", content }] };
}

function offerResults() {
  const callList = turns.at(-1)?.callList;
  callList?.open();
  if (document.activeElement === box && !box.value) callList?.firstEmpty?.focus({ preventScroll: true });
}

/** Send keeps its place beside Stop, so that a double click on either cannot hit the other. */
function setRunning(controller) {
  if (document.activeElement === byId("stop")) box.focus();
  byId("stop").hidden = !controller;
  byId("send").ariaDisabled = chat.ariaBusy = String(Boolean(controller));
  return (running = controller);
}

function sendMessage() {
  const question = box.value.trim();
  box.focus();
  if (!question || running) return;
  box.value = "";
  ask(question);
}

function sendResults() {
  const empty = turns.at(-1).callList.firstEmpty;
  (empty ?? box).focus();
  if (!empty) ask("");
}

function newChat() {
  running?.abort();
  setRunning(null);
  if (box.value === takenBack?.question) box.value = "";
  [turns.length, takenBack] = [0, null];
  chat.replaceChildren();
  box.focus();
}

document.addEventListener("submit", (event) => {
  event.preventDefault();
  (event.target === byId("composer") ? sendMessage : sendResults)();
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  if (!event.target.matches("form textarea:read-write")) return;
  event.preventDefault();
  event.target.form.requestSubmit();
});
byId("stop").onclick = () => {
  running.abort();
  box.focus();
};
byId("clear").onclick = newChat;
