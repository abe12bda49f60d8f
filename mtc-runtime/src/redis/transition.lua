-- One operation on one key: compare, write and publish, atomically.
-- The twin of protocol/table.rs, which gives the reasons for each rule. Redis builds a script's
-- functions and tables anew at each call, so the record is a set of locals that change in place.
--
-- KEYS[1]  the key; without arguments, the script is only loaded
-- ARGV[1]  the operation and its numbers and tokens, as script.rs packs them
-- ARGV[2]  the stamps that the server honours: 8 bytes for its own epoch, then any inherited
-- ARGV[3]  an answer's body
-- ARGV[4]  the node's estimate of the server's time
-- ARGV[5]  a channel, if there is a message, which is ARGV[6]
-- Returns  for a lookup, a beginning or a fill, granted (0 or 1), the time in milliseconds and the record;
--          otherwise twice the time, plus granted

local key, stamps, channel = KEYS[1], ARGV[2], ARGV[5]
if not stamps then return 0 end

local READ, RENEW, EXTEND, BEGIN, FILL, FILL_ABSENT, PUT, DELETE, INVALIDATE, KEEP, ROTATE, SUSPEND, RESUME =
  0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12
local ABSENT, VALUE, TOMBSTONE, MISSING, FENCE, GENERATION = 0, 1, 2, 3, 4, 5
local PREAMBLE, HEADER, HEADER_LEN = 'mtc\1', '>c4BBi4I4I6I6I6I6c8c8c8', 62
local FORMAT_2, MARKS, MARKS_LEN = 'mtc\2', '>c4c8I6c8I6', 32
local NONE = '\0\0\0\0\0\0\0\0'
local UNREADABLE_FENCE_MS, LAPSED_LEASE_MS, SPARE_MS, LONGEST_NOTE = 300000, 60000, 50, 8192

-- A Lua number cannot hold an i64, so a version is its high and its low 32 bits, or nil for none.
-- No version is less than any version.
local function less(a_high, a_low, b_high, b_low)
  if not (a_high and b_high) then return b_high ~= nil end
  return a_high < b_high or (a_high == b_high and a_low < b_low)
end

local function add(high, low, one)
  if not high then return nil end
  local carried = high + math.floor((low + one) / 2 ^ 32)
  if carried >= 2 ^ 31 or carried < -2 ^ 31 then return high, low end
  return carried, (low + one) % 2 ^ 32
end

-- `span` is how long a lease, a placeholder, a fence or a generation is to last. `own_token` is a lease,
-- or names a mark.
local op, has_new, new_high, new_low, span, own_token, settle, new_serial, ttl, new_generation, rest =
  struct.unpack('>BBi4I4I6c8I6c8I6c8', ARGV[1])
if has_new == 0 then new_high = nil end

-- Some services refuse TIME in a script.
local clock = redis.pcall('TIME')
local now = clock.err and tonumber(ARGV[4]) or clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Opening

local stored = redis.pcall('GET', key)
if type(stored) == 'table' and not string.find(stored.err, 'WRONGTYPE', 1, true) then return stored end
local preamble, state, versioned, high, low, answers_until, settles_at, expires_at, lease_until,
  lease, serial, generation
if type(stored) == 'string' and #stored >= HEADER_LEN then
  preamble, state, versioned, high, low, answers_until, settles_at, expires_at, lease_until,
    lease, serial, generation = struct.unpack(HEADER, stored)
  if versioned == 0 then high = nil end
end
local readable = preamble == PREAMBLE and state <= GENERATION and (state == GENERATION) == (op >= KEEP)
if readable and state == GENERATION then
  -- After a restart from a snapshot, or a failover, entries may be older than writes that were
  -- acknowledged. A generation from another epoch is void, and with it they are.
  local at = string.find(stamps, serial, 1, true)
  readable, serial = at and at % 8 == 1, NONE
end
if not readable then
  state, high, settles_at, lease, lease_until = FENCE, nil, 0, NONE, 0
  expires_at = stored and now + UNREADABLE_FENCE_MS or 0
end

local body_at, doubt, doubted_at, write, written_at = HEADER_LEN + 1, nil, nil, nil, nil
if readable and #stored >= HEADER_LEN + MARKS_LEN then
  preamble, doubt, doubted_at, write, written_at = struct.unpack(MARKS, stored, body_at)
  if preamble == FORMAT_2 then body_at = body_at + MARKS_LEN else doubt = nil end
end

-- Ageing

if lease == NONE or lease_until + LAPSED_LEASE_MS <= now then lease, lease_until = NONE, 0 end
if expires_at <= now and lease == NONE then doubt = nil end
local was_marked = doubt ~= nil
if not was_marked then doubt, doubted_at, write, written_at = own_token, now, own_token, now end
local floor_high, floor_low = high, low
if state == TOMBSTONE then floor_high, floor_low = add(high, low, 1) end
local answers = state == VALUE or state == TOMBSTONE or state == MISSING
local stale = state == FENCE or (answers and answers_until <= now)
local keeps_body = expires_at > now and not stale
if expires_at <= now then
  state, floor_high, settles_at, expires_at = ABSENT, nil, 0, 0
elseif stale then
  state = FENCE
  if settles_at <= now then floor_high = nil end
end
if not keeps_body then
  answers, high, low, answers_until, serial, generation = false, floor_high, floor_low, 0, NONE, NONE
end
local vacant = state == ABSENT or state == MISSING

-- Transitions. Each says whether the record is `changed` and the caller's wish `granted`. One that
-- stores the caller's answer names the state that it is to have.

local changed, granted, answered, body = true, true, nil, nil
if op == READ or op == RENEW then
  if op == READ then
    local current = new_generation == NONE or new_generation == generation
    granted = not (answers and current and serial ~= new_serial) and lease_until <= now
  else
    granted = lease == own_token
  end
  changed = granted
  if granted and span == 0 then
    lease, lease_until = NONE, 0
  elseif granted then
    lease, lease_until = own_token, now + span
  end
elseif op == EXTEND then
  granted = state == VALUE and serial == new_serial and answers_until < now + ttl
  changed = granted
  if granted then answers_until, expires_at = now + ttl, math.max(expires_at, now + ttl) end
elseif op == BEGIN then
  changed = not was_marked and span > 0
  granted = changed
  if changed then expires_at = math.max(expires_at, now + span) end
elseif op <= FILL_ABSENT and lease ~= own_token then
  changed, granted = false, false
elseif op <= FILL_ABSENT then
  lease, lease_until = NONE, 0
  if settles_at <= now then floor_high = nil end
  if op == FILL then
    granted = not (new_high and less(new_high, new_low, floor_high, floor_low))
    answered = granted and VALUE
  else
    answers_until, serial, generation, body = now + ttl, new_serial, new_generation, ARGV[3]
    expires_at = vacant and answers_until or math.max(answers_until, expires_at)
    if floor_high and not vacant then
      high, low = add(floor_high, floor_low, -1)
      answers_until = math.min(answers_until, settles_at)
    else
      high, settles_at = nil, now
    end
    state = vacant and MISSING or TOMBSTONE
  end
elseif op <= INVALIDATE then
  lease, lease_until = NONE, 0
  local kept, casts_doubt = false, true
  if op ~= INVALIDATE and new_high then
    local is_timed, seen_doubt, seen_write, began, age = struct.unpack('>Bc8c8I6I6', ARGV[1], rest)
    local doubted, written = doubt ~= seen_doubt, write ~= seen_write
    if is_timed == 1 then
      began = math.min(began, now - age)
      doubted, written = doubted_at >= began, written_at >= began
    end
    local comparable = state == VALUE and high
    local may_replace = is_timed == 0 or comparable or state == MISSING
    local lower = less(new_high, new_low, high, low)
    if op == PUT then
      local is_above = floor_high and less(floor_high, floor_low, new_high, new_low)
      lower = comparable and lower
      kept = (lower and written) or (comparable and not (lower or is_above) and ARGV[3] == string.sub(stored, body_at))
      if not (kept or doubted) and may_replace and (is_above or not (written or comparable)) then
        answered = VALUE
      end
      casts_doubt = not (answered or kept) and (lower or not floor_high)
    elseif may_replace and not (written or lower) then
      answered = TOMBSTONE
    else
      new_high, new_low = add(new_high, new_low, 1)
    end
  end
  write, written_at = own_token, now
  if casts_doubt then doubt, doubted_at = own_token, now end
  granted = answered ~= nil or op == INVALIDATE
  if not (answered or kept) then
    local rose = less(floor_high, floor_low, new_high, new_low)
    if rose then high, low = new_high, new_low else high, low = floor_high, floor_low end
    if rose or state ~= FENCE then settles_at = now + settle end
    state, answers_until, expires_at = FENCE, 0, now + math.max(span, settle)
    serial, generation, body = NONE, NONE, ''
  end
elseif op == RESUME then
  local note, at = state == GENERATION and string.sub(stored, body_at) or '', 10
  while at < #note and string.sub(note, at, at + 7) ~= new_generation do at = at + 8 end
  changed, granted = at < #note, at < #note
  if changed and #note == 17 then
    high, low, answers_until, generation, body = 0, 0, now, string.sub(note, 2, 9), ''
  elseif changed then
    body = string.sub(note, 1, at - 1) .. string.sub(note, at + 8)
  end
elseif op ~= KEEP or state ~= GENERATION then
  body = ''
  if op == SUSPEND and state == GENERATION then
    local note = string.sub(stored, body_at)
    if #note == 0 or #note >= LONGEST_NOTE or settles_at <= now then note = 's' .. generation end
    body = note .. new_generation
  else
    expires_at = 0
  end
  state, high, answers_until, expires_at = GENERATION, nil, now, math.max(expires_at, now + 2 * span)
  settles_at = op ~= KEEP and now + settle or 0
  lease, lease_until, serial, generation = NONE, 0, NONE, new_generation
elseif expires_at < now + span then
  expires_at = now + 2 * span
else
  changed, granted = false, false
end
if answered then
  state, high, low, serial, generation, body = answered, new_high, new_low, new_serial, new_generation, ARGV[3]
  answers_until, settles_at, expires_at = now + ttl, now + settle, now + (ttl > settle and ttl or settle)
end

-- Storing

-- A script that fails keeps what it did, so the message goes first: a spare one is harmless.
if channel then redis.call('PUBLISH', channel, ARGV[6]) end
if op == BEGIN and not changed then body = '' end
body = body or (keeps_body and string.sub(stored, body_at)) or ''
local marks = ''
if state ~= GENERATION and (changed or was_marked) then
  marks = struct.pack(MARKS, FORMAT_2, doubt, doubted_at, write, written_at)
end
local header = struct.pack(HEADER, PREAMBLE, state, high and 1 or 0, high or 0, high and low or 0,
  answers_until, settles_at, expires_at, lease_until,
  lease, state == GENERATION and string.sub(stamps, 1, 8) or serial, generation)
local kept_until = lease == NONE and expires_at or math.max(expires_at, lease_until + LAPSED_LEASE_MS)
if changed and kept_until <= now then
  redis.call('DEL', key)
elseif changed then
  -- Redis counts from the script's start, which is a little before `now`.
  local life = string.format('%.0f', kept_until - now + SPARE_MS)
  local outcome = redis.pcall('SET', key, header .. marks .. body, 'PX', life)
  if outcome.err then
    if not string.find(outcome.err, 'OOM', 1, true) then return outcome end
    if not (op == ROTATE or op == SUSPEND or channel) then return redis.error_reply('OOM no room') end
    -- Redis is full, and what a write replaced has to go all the same. After DEL it allows a SET,
    -- which is spent on a fence that is small and lasts only until the write has settled.
    redis.call('DEL', key)
    if op < ROTATE then
      if state == TOMBSTONE then high, low = add(high, low, 1) end
      local fence = struct.pack(HEADER, PREAMBLE, FENCE, high and 1 or 0, high or 0, high and low or 0,
        0, now + settle, now + settle, 0, NONE, NONE, NONE)
      redis.pcall('SET', key, fence .. marks, 'PX', string.format('%.0f', settle))
      granted = op == INVALIDATE
    end
  end
end

granted = granted and 1 or 0
if op == RENEW or op == EXTEND or (op >= PUT and op ~= KEEP) then return 2 * now + granted end
if op ~= READ and op ~= KEEP and granted == 1 then body = '' end
return { granted, now, header .. marks .. body }
