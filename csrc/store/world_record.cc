// The layout of a record, in the encoding of base/wire.h:
//
//   head               format (u16), state (u8)
//   forming, closing   the bootstrap root's id (u64), IP address (text), port (u16)
//   formed             waiting (u32), generation (u64), arbiter (u8), min_size (i32), epoch (u64),
//                      size (i32), and each member
//   a member           member, process and host id (u64 each), IP address (text), port (u16),
//                      whether it shares memory (u8), metadata (text)
//
// Unless the record is closing, a tail follows:
//
//   head               version (u16), and if formed the query mark (u8)
//   names              for the root, or for each member: label, host name (text each), pid (u32)
//   formed             max_size (i32, 0 for none), keep_ranks (u8), the number of spares (u32)
//   each spare         a member, its names, the max_size that binds it (i32), its order (u64)

#include "store/world_record.h"

#include "base/crypto.h"
#include "base/text.h"
#include "base/wire.h"

namespace multiworld::store {
namespace {

using State = WorldRecord::State;

// The fields of a WorldRecord, with a view that can be filled in.
struct Fields {
  State state{};
  MemberInfo root{};
  View view{};
  uint32_t waiting = 0;
  std::vector<Joiner> spares{};
};

void writeMember(const MemberInfo& info, Writer& out) {
  out.put(info.id, info.process, info.host, info.ip, info.port, info.sharesMemory, info.metadata);
}

MemberInfo readMember(Reader& in) {
  MemberInfo info;
  in.into(info.id, info.process, info.host, info.ip, info.port, info.sharesMemory, info.metadata);
  return info;
}

// The body is frozen, and so does not use the wire format of View.
void writeBody(const WorldRecord& record, Writer& out) {
  out.put(kRecordFormat, record.state);
  if (record.state != State::kFormed) {
    out.put(record.root.id, record.root.ip, record.root.port);
    return;
  }
  const View& view = *record.view;
  out.put(record.waiting, view.config.generation, view.config.arbiter, view.config.minSize,
          view.epoch, view.size());
  for (const MemberInfo& info : view.members) writeMember(info, out);
}

Fields readBody(Reader& in) {
  if (in.get<uint16_t>() != kRecordFormat) throw ProtocolError("a record has another format");
  Fields fields{in.get<State>()};
  if (fields.state != State::kFormed) {
    in.into(fields.root.id, fields.root.ip, fields.root.port);
    return fields;
  }
  View& view = fields.view;
  int size = 0;
  in.into(fields.waiting, view.config.generation, view.config.arbiter, view.config.minSize,
          view.epoch, size);
  if (size < 1 || size > kMaxMembers) throw ProtocolError("a record has a bad size");
  while (view.size() < size) view.members.push_back(readMember(in));
  return fields;
}

// A new field goes at the end of this function and of readTail().
void writeTail(const WorldRecord& record, Writer& out) {
  const auto writeNames = [&out](const MemberInfo& info) {
    out.put(info.label, info.hostName, info.pid);
  };
  out.put(kRecordTailVersion);
  if (record.state == State::kForming) return writeNames(record.root);
  out.put(false);  // The query mark, which only queriedRecord() sets.
  for (const MemberInfo& info : record.view->members) writeNames(info);
  const WorldConfig& config = record.view->config;
  out.put(config.maxSize, config.keepRanks, static_cast<uint32_t>(record.spares.size()));
  for (const Joiner& spare : record.spares) {
    writeMember(spare.info, out);
    writeNames(spare.info);
    out.put(spare.terms.maxSize, spare.terms.order);
  }
}

void readTail(Reader& in, Fields& fields) {
  const auto readNames = [&in](MemberInfo& info) {
    info.label = readLabel(in);
    info.hostName = readLabel(in);
    in.into(info.pid);
  };
  if (in.get<uint16_t>() == 0) throw ProtocolError("a record's tail has no version");
  if (fields.state == State::kForming) return readNames(fields.root);
  in.get<bool>();  // The query mark.
  for (MemberInfo& info : fields.view.members) readNames(info);
  WorldConfig& config = fields.view.config;
  config.maxSize = readMaxSize(in, fields.view.size());
  in.into(config.keepRanks);
  for (auto count = in.get<uint32_t>(); count > 0; --count) {
    Joiner& spare = fields.spares.emplace_back(Joiner{readMember(in)});
    readNames(spare.info);
    in.into(spare.terms.maxSize, spare.terms.order);
  }
}

// A record whose body is readable must never count as unreadable, since that gets it overwritten.
Fields addTail(Reader& in, const Fields& body) {
  try {
    Fields all = body;
    readTail(in, all);
    return all;
  } catch (const ProtocolError&) {
    return body;
  }
}

// Lies beyond the end of a record that has no tail.
size_t queryMarkOffset(std::string_view bytes) {
  Reader in(bytes);
  Fields fields = readBody(in);
  Writer body;
  writeBody({fields.state, {}, std::make_shared<const View>(std::move(fields.view))}, body);
  return body.take().size() + sizeof kRecordTailVersion;
}

}  // namespace

std::string WorldRecord::encode() const {
  Writer out;
  writeBody(*this, out);
  if (state != State::kClosing) writeTail(*this, out);
  return out.take();
}

std::optional<WorldRecord> WorldRecord::decode(std::string_view bytes) {
  if (bytes.empty()) return std::nullopt;  // Every join meets this case, and an exception is slow.
  try {
    Reader in(bytes);
    Fields fields = readBody(in);
    if (fields.state != State::kClosing) fields = addTail(in, fields);
    WorldRecord record{fields.state, std::move(fields.root), nullptr, fields.waiting,
                       std::move(fields.spares)};
    if (record.state == State::kFormed) {
      record.view = std::make_shared<const View>(std::move(fields.view));
    }
    return record;
  } catch (const ProtocolError&) {
    return std::nullopt;
  }
}

// Format numbers stay below 256, so that stray text under the key is not mistaken for a record.
std::string describeNewerRecord(std::string_view bytes) {
  const uint16_t format = bytes.size() < sizeof format ? 0 : Reader(bytes).get<uint16_t>();
  if (format <= kRecordFormat || format > UINT8_MAX) return "";
  return concat("its record was written by an incompatible release of multiworld: it has format ",
                format, ", and this release reads format ", kRecordFormat);
}

std::string recordKey(const std::string& world) {
  return std::string(kRecordPrefix) + world;
}

// This changes the bytes in place, so that the fields of a later release survive.
std::string queriedRecord(std::string bytes) {
  if (const size_t offset = queryMarkOffset(bytes); offset < bytes.size()) bytes[offset] = 1;
  return bytes;
}

bool isQueried(std::string_view bytes) {
  const size_t offset = queryMarkOffset(bytes);
  return offset < bytes.size() && bytes[offset] != 0;
}

std::string closingRecord(uint64_t nonce) {
  return WorldRecord{WorldRecord::State::kClosing, {.id = nonce}}.encode();
}

void eraseRecord(Store& store, const std::string& world, const std::string& bytes) {
  const std::string key = recordKey(world);
  const std::string closing = closingRecord(randomId());
  store.replace(key, bytes, closing);
  if (store.read(key) != closing) return;
  store.erase(key);
  // This may erase a newer world's report. Its sender then writes it again.
  const std::string reportKey = std::string(kDialReportPrefix) + world;
  if (!store.read(reportKey).empty()) store.erase(reportKey);
}

}  // namespace multiworld::store
