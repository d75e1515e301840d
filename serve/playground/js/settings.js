// The side panel: reads the tools and the settings into a request's body.

const MODES = ["auto", "required", "none"];
const SCHEMA_KEYS = ["parameters", "input_schema", "inputSchema"]; // OpenAI's, Anthropic's and MCP's
const OTHER_KEYS = ["name", "description", "strict", "title", "annotations", "outputSchema", "cache_control"];

/** Takes a list of tools, a single tool, or an object such as a request that has `tools`. */
function readTools() {
  let written;
  try {
    written = JSON.parse(byId("tools").value.trim() || "[]");
  } catch (error) {
    throw new Error(`The tools are not valid JSON: ${error.message}`);
  }
  return [written?.tools ?? written].flat().map(readTool);
}

/** Gives a function as OpenAI has it. A tool may be bare, or nested under `function`. */
function readTool(tool) {
  const { function: nested, ...outer } = tool ?? {};
  const { type = "function", ...fields } = { ...outer, ...nested };
  const [schemaKey, secondKey] = SCHEMA_KEYS.filter((key) => fields[key] != null);
  // Anthropic calls its functions custom tools.
  if (type !== "function" && !(type === "custom" && schemaKey)) {
    throw new Error(`Only functions can be tried here, and one tool has the type "${type}".`);
  }
  if (typeof fields.name !== "string") throw new Error("Each tool needs a name.");
  if (secondKey) throw new Error(`${fields.name} has both "${schemaKey}" and "${secondKey}". Keep one.`);
  const unknown = Object.keys(fields).find((key) => ![...SCHEMA_KEYS, ...OTHER_KEYS].includes(key));
  if (unknown && !schemaKey) {
    throw new Error(`${fields.name} has the unknown key "${unknown}". Its schema goes in "parameters".`);
  }
  const { [schemaKey]: parameters, ...rest } = fields;
  return { ...rest, parameters };
}

function offerChoices() {
  const [choice, fault] = [byId("choice"), byId("tools-fault")];
  try {
    const chosen = choice.value;
    const named = readTools().map(({ name }) => new Option(name, `tool:${name}`));
    choice.replaceChildren(...MODES.map((mode) => new Option(mode)), ...named);
    choice.value = chosen;
    if (!choice.value) choice.value = "auto";
    fault.hidden = true;
  } catch (error) {
    Object.assign(fault, { textContent: error.message, hidden: false });
  }
}

function readNumber(id) {
  const { validity, labels, value, valueAsNumber } = byId(id);
  if (validity.badInput) throw new Error(`${labels[0].textContent.trim()} is not a number.`);
  return value === "" ? null : valueAsNumber;
}

function readProcessors() {
  try {
    return JSON.parse(byId("processors").value.trim() || "null");
  } catch (error) {
    throw new Error(`The processors are not valid JSON: ${error.message}`);
  }
}

function requestBody(messages) {
  const [choice, system, thinking] = ["choice", "system", "thinking"].map((id) => byId(id).value);
  const named = { type: "function", function: { name: choice.slice("tool:".length) } };
  return {
    messages: [...(system ? [{ role: "system", content: system }] : []), ...messages],
    tools: readTools().map((one) => ({ type: "function", function: one })),
    tool_choice: MODES.includes(choice) ? choice : named,
    chat_template_kwargs: thinking ? { enable_thinking: thinking === "true" } : {},
    temperature: readNumber("temperature"),
    max_tokens: readNumber("limit"),
    processors: readProcessors() ?? undefined,
    logprobs: true, // they say which tokens were forced
    stream: true,
    stream_options: { include_usage: true },
  };
}

byId("tools").oninput = offerChoices;
offerChoices();
