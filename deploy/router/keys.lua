-- The keys that haproxy.cfg routes by. A body may be cut off, so it is searched and not parsed.

-- From opencode (or any client that wants to choose), Claude Code and Codex.
local SESSION_HEADERS = { "x-session-affinity", "x-claude-code-session-id", "session-id" }
-- A replica with this many open requests from this router gets no more, while another has fewer.
local FULL = tonumber(os.getenv("FULL") or 64)

-- The text of the opening user messages. What precedes them is the same in all of an agent's chats.
local function opening(body)
  -- Remove escapes, and braces inside strings, so that %b{} can find where each message ends.
  body = body:gsub("\\.", ""):gsub('"[^"]*"', function(text) return (text:gsub("[{}]", "")) end)
  local position = body:match('"messages"%s*:%s*%[()') or body:match('"input"%s*:%s*%[()')
  if not position then return body:match('"input"%s*:%s*"([^"]*)"') end
  local texts = {}
  while true do
    local message
    message, position = body:match("^[%s,]*(%b{})()", position)
    if not message then break end
    if message:find('"role"%s*:%s*"user"') then
      -- Only the text, since clients move cache_control from turn to turn.
      for name, text in message:gmatch('"(%a+)"%s*:%s*"([^"]*)"') do
        if name == "content" or name == "text" then table.insert(texts, text) end
      end
    elseif #texts > 0 then
      break
    end
  end
  return table.concat(texts)
end

-- HAProxy would take nil for the key "0".
local function register(name, find)
  core.register_fetches(name, function(txn) return find(txn) or "" end)
end

local function conversation(txn)
  for _, name in ipairs(SESSION_HEADERS) do
    local session = txn.sf:req_fhdr(name)
    if session ~= "" then return session end
  end
  return opening(txn.sf:req_body()) or ""
end

local function wanted_response(txn)
  return txn.sf:path():match("^/v1/responses/(resp_%x+)")
    or txn.sf:req_body():match('"previous_response_id"%s*:%s*"(resp_%x+)"')
end

register("wanted_response", wanted_response)

-- Rendezvous hashing, among the replicas that have room. It goes by address, so all routers agree.
register("replica", function(txn)
  local key = not wanted_response(txn) and conversation(txn)
  if not key or key == "" then return nil end
  local digest, best, best_score = txn.c:xxh64(key), nil, nil
  for name, server in pairs(core.backends.replicas.servers) do
    local stats = server:get_stats()
    if stats.status:match("^UP") and stats.scur < FULL then
      local score = txn.c:xxh64(digest .. server:get_addr())
      if not best or score > best_score then best, best_score = name, score end
    end
  end
  return best
end)

register("new_response", function(txn)
  return txn.sf:res_body():match('"id"%s*:%s*"(resp_%x+)"')
end)
