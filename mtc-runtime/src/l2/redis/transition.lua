-- One operation on one key: compare, write and publish, atomically.
-- The twin of protocol/table.rs, which gives the reasons for each rule.
--
-- KEYS[1]  the key
-- ARGV     operation, channel, message (both empty for none), the operation's own arguments, and
--          last the stamps that the server honours: 8 bytes for its own term, then any inherited
-- Returns  granted (0 or 1), the time in milliseconds, and the record (empty if not asked for)

-- Run without a key, the script is only loaded.
if #KEYS == 0 then return 0 end

local key, op, channel, message = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
local stamps = ARGV[#ARGV]
local own_stamp = string.sub(stamps, 1, 8)

local PREAMBLE, HEADER, HEADER_LEN = 'mtc\1', '>c4BBi4I4I6I6I6I6c8c8c8', 62
local ABSENT, VALUE, TOMBSTONE, MISSING, FENCE, GENERATION = 0, 1, 2, 3, 4, 5
local NONE = '\0\0\0\0\0\0\0\0'
local UNREADABLE_FENCE_MS, NOTE_S = 300000, 86400

-- The key holds the stamps that a node has vouched for, for the other nodes to learn. Gives the
-- inherited ones. It runs every command that a write needs: after DEL, a full Redis allows the SET.
if op == 'ping' then
  local note, own = redis.pcall('GET', key), PREAMBLE .. stamps
  local agrees = type(note) == 'string' and string.sub(note, 1, 12) == string.sub(own, 1, 12)
  if not agrees or #note < #own then note = own end
  redis.call('TIME')
  redis.call('DEL', key)
  redis.call('GET', key)
  if #note > 12 then redis.call('SET', key, note, 'EX', NOTE_S) else redis.call('SET', key, '', 'XX') end
  return string.sub(note, 13)
end

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local taken = 3
local function argument()
  taken = taken + 1
  return ARGV[taken]
end

local function number_argument()
  return tonumber(argument())
end

-- A Lua number cannot hold an i64, so a version is { high 32 bits, low 32 bits }, or nil for none.

local function version_argument()
  local bytes = argument()
  if bytes ~= '' then return { struct.unpack('>i4I4', bytes) } end
end

-- No version is less than any version.
local function less(a, b)
  if not (a and b) then return b ~= nil end
  return a[1] < b[1] or (a[1] == b[1] and a[2] < b[2])
end

local function higher(a, b)
  if less(a, b) then return b end
  return a
end

local function add(version, one)
  if not version then return nil end
  local low = version[2] + one
  local high = version[1] + math.floor(low / 2 ^ 32)
  if high >= 2 ^ 31 or high < -2 ^ 31 then return version end
  return { high, low % 2 ^ 32 }
end

-- Records

local function blank(state)
  return {
    state = state, answers_until = 0, settles_at = 0, expires_at = 0, lease_until = 0,
    lease = NONE, serial = NONE, generation = NONE, body = '',
  }
end

local function encode(r, serial)
  local version = r.version or { 0, 0 }
  return struct.pack(HEADER, PREAMBLE, r.state, r.version and 1 or 0, version[1], version[2],
    r.answers_until, r.settles_at, r.expires_at, r.lease_until,
    r.lease, serial or r.serial, r.generation) .. r.body
end

local function decode(bytes)
  if type(bytes) ~= 'string' or #bytes < HEADER_LEN then return nil end
  local r, preamble, versioned, high, low = {}
  preamble, r.state, versioned, high, low, r.answers_until, r.settles_at, r.expires_at,
    r.lease_until, r.lease, r.serial, r.generation = struct.unpack(HEADER, bytes)
  if preamble ~= PREAMBLE or r.state > GENERATION then return nil end
  if versioned ~= 0 then r.version = { high, low } end
  r.body = string.sub(bytes, HEADER_LEN + 1)
  return r
end

local function answers(r)
  return r.state == VALUE or r.state == TOMBSTONE or r.state == MISSING
end

local function vacant(r)
  return r.state == ABSENT or r.state == MISSING
end

local function floor_of(r)
  if r.state == TOMBSTONE then return add(r.version, 1) end
  return r.version
end

local function live_floor(r)
  if r.settles_at > now then return floor_of(r) end
  return nil
end

local function leased(r, lease, lease_for)
  if lease_for == 0 then
    r.lease, r.lease_until = NONE, 0
  else
    r.lease, r.lease_until = lease, now + lease_for
  end
  return r
end

local function answer_argument()
  local answer = {}
  answer.version = version_argument()
  answer.ttl = number_argument()
  answer.serial = argument()
  answer.generation = argument()
  answer.body = argument()
  return answer
end

local function answered(state, answer, settle)
  local r = blank(state)
  r.version, r.serial, r.generation, r.body =
    answer.version, answer.serial, answer.generation, answer.body
  r.answers_until, r.settles_at = now + answer.ttl, now + settle
  r.expires_at = now + math.max(answer.ttl, settle)
  return r
end

local function fence(floor, settles_at, expires_at)
  local r = blank(FENCE)
  r.version, r.settles_at, r.expires_at = floor, settles_at, expires_at
  return r
end

local function generation(token, settles_at, keep_for)
  local r = blank(GENERATION)
  r.generation, r.answers_until = token, now
  r.settles_at, r.expires_at = settles_at, now + 2 * keep_for
  return r
end

local function honoured(stamp)
  for at = 1, #stamps, 8 do
    if string.sub(stamps, at, at + 7) == stamp then return true end
  end
end

local function open()
  local stored = redis.pcall('GET', key)
  if not stored then return blank(ABSENT) end
  if type(stored) == 'table' and not string.find(stored.err, 'WRONGTYPE', 1, true) then
    error(stored)
  end
  local r = decode(stored)
  if r and r.state == GENERATION then
    -- After a restart from a snapshot, or a failover, entries may be older than writes that were
    -- acknowledged. A generation from another term is void, and with it they are.
    if honoured(r.serial) then r.serial = NONE else r = nil end
  end
  if r and (r.state == GENERATION) == (op == 'generation' or op == 'rotate') then return r end
  return fence(nil, 0, now + UNREADABLE_FENCE_MS)
end

local function aged(held)
  local lease, lease_for = held.lease, math.max(held.lease_until - now, 0)
  if held.expires_at <= now then
    held = blank(ABSENT)
  elseif held.state == FENCE or (answers(held) and held.answers_until <= now) then
    held = fence(live_floor(held), held.settles_at, held.expires_at)
  end
  return leased(held, lease, lease_for)
end

-- Transitions. Each gives the record to write back, if any, and whether the caller's wish is granted.

local function read(held)
  local lease, lease_for, expected, unusable = ARGV[4], tonumber(ARGV[5]), ARGV[6], ARGV[7]
  local current = expected == NONE or expected == held.generation
  local usable = answers(held) and current and held.serial ~= unusable
  if usable or held.lease ~= NONE then return nil, false end
  return leased(held, lease, lease_for), true
end

local function renew(held)
  local lease = argument()
  if held.lease ~= lease then return nil, false end
  return leased(held, lease, number_argument()), true
end

local function fill(held)
  if held.lease ~= argument() then return nil, false end
  local found = argument() == '1'
  local settle = number_argument()
  local answer, floor = answer_argument(), live_floor(held)
  if found then
    if answer.version and less(answer.version, floor) then return leased(held, NONE, 0), false end
    return answered(VALUE, answer, settle), true
  end
  local r = answered(MISSING, answer, 0)
  r.version = nil
  if not vacant(held) then
    r.state, r.expires_at = TOMBSTONE, math.max(r.expires_at, held.expires_at)
    if floor then
      r.version, r.settles_at = add(floor, -1), held.settles_at
      r.answers_until = math.min(r.answers_until, held.settles_at)
    end
  end
  return r, true
end

local function write(held)
  local fence_for = number_argument()
  local settle = number_argument()
  local cause
  leased(held, NONE, 0)
  if op == 'put' then
    local new = answer_argument()
    if new.version then
      local comparable = held.state == VALUE and held.version
      if vacant(held) or (comparable and less(held.version, new.version)) then
        return answered(VALUE, new, settle), true
      end
      if comparable and (less(new.version, held.version) or new.body == held.body) then
        return held, false
      end
    end
    cause = new.version
  elseif op == 'delete' then
    local new = answer_argument()
    local supersedes = held.state == TOMBSTONE or not less(new.version, held.version)
    if new.version and (vacant(held) or (answers(held) and held.version and supersedes)) then
      new.version = higher(new.version, held.version)
      return answered(TOMBSTONE, new, settle), true
    end
    cause = add(new.version, 1)
  else
    cause = version_argument()
  end
  local floor = higher(floor_of(held), cause)
  local rose = held.state ~= FENCE or less(held.version, floor)
  local settles_at = rose and now + settle or held.settles_at
  return fence(floor, settles_at, now + math.max(fence_for, settle)), op == 'invalidate'
end

local function keep_generation(held)
  local fresh, keep_for = ARGV[4], tonumber(ARGV[5])
  if held.state ~= GENERATION then return generation(fresh, 0, keep_for), true end
  if held.expires_at >= now + keep_for then return nil, false end
  held.expires_at = now + 2 * keep_for
  return held, true
end

local function rotate()
  return generation(ARGV[4], now + tonumber(ARGV[6]), tonumber(ARGV[5])), true
end

local function set(r, kept_until)
  local bytes = encode(r, r.state == GENERATION and own_stamp)
  return redis.pcall('SET', key, bytes, 'PXAT', string.format('%.0f', kept_until))
end

-- Tells whether the record went in as it is.
local function store(r)
  local kept_until = math.max(r.expires_at, r.lease_until)
  if kept_until <= now then
    redis.call('DEL', key)
    return true
  end
  local outcome = set(r, kept_until)
  if not outcome.err then return true end
  local is_write = op == 'rotate' or channel ~= ''
  if not (is_write and string.find(outcome.err, 'OOM', 1, true)) then error(outcome) end
  -- Redis is full, and what a write replaced has to go all the same. After DEL it allows a SET,
  -- which is spent on a fence that is small and lasts only until the write has settled.
  redis.call('DEL', key)
  if op ~= 'rotate' then
    local settled = now + tonumber(ARGV[5])
    set(fence(floor_of(r), settled, settled), settled)
  end
  return op == 'rotate' or op == 'invalidate'
end

local transitions = {
  read = read, renew = renew, fill = fill, put = write, delete = write, invalidate = write,
  generation = keep_generation, rotate = rotate,
}

local held = aged(open())
local changed, granted = transitions[op](held)
-- A script that fails keeps what it did, so the message goes first: a spare one is harmless.
if channel ~= '' then redis.call('PUBLISH', channel, message) end
if changed and not store(changed) then granted = false end

if op == 'fill' and granted then changed.body = '' end
local shown = op == 'read' or op == 'generation' or op == 'fill'
return { granted and 1 or 0, now, shown and encode(changed or held) or '' }
