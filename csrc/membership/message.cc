#include "membership/message.h"

#include <algorithm>

#include "base/text.h"

namespace multiworld {

std::string MembershipMessage::encode() const {
  Writer out;
  from.write(out.put(kind, rank, generation, epoch, refusal.why, refusal.isFinal));
  out.put(ballot.round, ballot.proposer, accepted.round, accepted.proposer, round, isSpare);
  terms.write(out);
  out.put(checkIn.callId, checkIn.calling, checkIn.toContact, checkIn.broken,
          checkIn.timeout.count(), checkIn.unreachable,
          static_cast<uint32_t>(checkIn.joiners.size()));
  for (const Joiner& joiner : checkIn.joiners) joiner.write(out);
  out.put(view != nullptr);
  if (view) view->write(out);
  return out.take();
}

MembershipMessage MembershipMessage::decode(std::string_view bytes) {
  Reader in(bytes);
  MembershipMessage message;
  in.into(message.kind, message.rank, message.generation, message.epoch, message.refusal.why,
          message.refusal.isFinal);
  message.refusal.why = printable(message.refusal.why);
  message.from = MemberInfo::read(in);
  in.into(message.ballot.round, message.ballot.proposer, message.accepted.round,
          message.accepted.proposer, message.round, message.isSpare);
  message.terms = JoinTerms::read(in);

  CheckIn& checkIn = message.checkIn;
  in.into(checkIn.callId, checkIn.calling, checkIn.toContact, checkIn.broken);
  checkIn.timeout = std::max(Duration(in.get<Duration::rep>()), Duration::zero());
  checkIn.unreachable = readRanks(in, kMaxMembers);
  for (auto count = in.get<uint32_t>(); count > 0; --count) {
    checkIn.joiners.push_back(Joiner::read(in));
  }
  if (in.get<bool>()) message.view = std::make_shared<const View>(View::read(in));
  if (!message.view && (message.kind == Kind::kDecided || message.kind == Kind::kAccept)) {
    throw ProtocolError("a membership message lacks its view");
  }
  return message;
}

}  // namespace multiworld
