#include "store/world_record.h"

#include "base/crypto.h"
#include "base/text.h"
#include "base/wire.h"

namespace multiworld::store {

std::string WorldRecord::encode() const {
  Writer out;
  out.put(kRecordFormat, state);
  if (state == State::kFormed) {
    view->write(out.put(waiting));
  } else {
    out.put(root.id, root.ip, root.port);
  }
  return out.take();
}

std::optional<WorldRecord> WorldRecord::decode(std::string_view bytes) {
  try {
    Reader in(bytes);
    if (in.get<uint16_t>() != kRecordFormat) return std::nullopt;
    WorldRecord record{in.get<State>()};
    if (record.state == State::kFormed) {
      record.view = std::make_shared<const View>(View::read(in.into(record.waiting)));
    } else {
      in.into(record.root.id, record.root.ip, record.root.port);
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

std::string closingRecord(uint64_t nonce) {
  return WorldRecord{WorldRecord::State::kClosing, {.id = nonce}}.encode();
}

void eraseRecord(Store& store, const std::string& world, const std::string& bytes) {
  const std::string key = recordKey(world);
  const std::string closing = closingRecord(randomId());
  store.replace(key, bytes, closing);
  if (store.read(key) == closing) store.erase(key);
}

}  // namespace multiworld::store
