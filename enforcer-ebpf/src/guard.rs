//! The hooks and maps on the host's end of an agent's interface. What the agent sends arrives there.

use aya_ebpf::bindings::{__sk_buff, BPF_NOEXIST, xdp_action};
use aya_ebpf::btf_maps::{Array, HashMap, LruHashMap};
use aya_ebpf::helpers::generated::bpf_skb_cgroup_id;
use aya_ebpf::macros::{btf_map, classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};
use enforcer_common::guard::{Conduit, Conduits, Frame, Post, Ruling, Tuple};
use enforcer_common::layout::{Endpoint, MAX_CONDUITS, MAX_POSTS};
use enforcer_common::{AccountId, CgroupId, Nanos, NetworkId, SocketState, Wire};

use crate::maps::{Kernel, NO_PREALLOC};
use crate::reset::{self, ETHERNET};
use crate::wire::{AF_INET, field, load};
use crate::{fence, global, now};

/// Leaves the frame to the next program on the interface, under tcx and as a filter.
const NEXT: i32 = -1;
pub(crate) const SHOT: i32 = 2;
const AF_INET6: u32 = 10;
const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const ARP: u16 = 0x0806;

#[btf_map]
static POSTS: HashMap<u32, Post, MAX_POSTS, NO_PREALLOC> = HashMap::new();
#[btf_map]
static CONDUITS: HashMap<Tuple, Conduit, MAX_CONDUITS, NO_PREALLOC> = HashMap::new();
/// Never written: a new conduit is too large for the stack, so it is copied from here.
#[btf_map]
static BLANK: Array<Conduit, 1> = Array::new();
/// A reply comes within a round trip, long before this many others could push its entry out.
#[btf_map]
static EXPECTED: LruHashMap<Tuple, AccountId, 16_384> = LruHashMap::new();

// Inlined, since each call costs 32 bytes of a stack that is nearly full.
#[classifier]
#[inline(always)]
fn enforcer_from(ctx: TcContext) -> i32 {
    guard(ctx.skb.skb, true)
}

#[classifier]
#[inline(always)]
fn enforcer_to(ctx: TcContext) -> i32 {
    guard(ctx.skb.skb, false)
}

/// It asks the maps too, so that `resume` works with no daemon to take it off.
#[xdp(frags)]
fn enforcer_cut(ctx: XdpContext) -> u32 {
    let is_isolated =
        post(field!(ctx.ctx, ingress_ifindex)).is_some_and(|p| p.is_isolated(&Kernel));
    if is_isolated { xdp_action::XDP_DROP } else { xdp_action::XDP_PASS }
}

#[inline(always)]
fn guard(skb: *mut __sk_buff, is_leaving: bool) -> i32 {
    let interface = field!(skb, ifindex);
    let Some(post) = post(interface) else {
        return NEXT;
    };
    if post.is_isolated(&Kernel) {
        return SHOT;
    }
    let is_seen = !is_leaving || (post.has_no_hooks == 0 && is_from_inet_socket(skb));
    let size = match u16::from_be(field!(skb, protocol) as u16) {
        IPV4 => size_of_packet(skb, 2, 0),
        IPV6 => size_of_packet(skb, 4, 40),
        ARP => return NEXT,
        _ => {
            return if is_seen || post.admits_the_unreadable(&Kernel, now()) { NEXT } else { SHOT };
        }
    };
    let mut frame = Frame::new(Bytes { skb, size }, interface, post);
    let ruling =
        if is_leaving { frame.leave(&Kernel, is_seen, now) } else { frame.arrive(&Kernel, now) };
    match ruling {
        Ok(Ruling::Pass) => NEXT,
        Ok(Ruling::Drop) => SHOT,
        Ok(Ruling::Reset) => reset::both_ends(skb, &frame, is_leaving).unwrap_or(SHOT),
        Err(fault) => {
            global::report(fault as u32);
            SHOT
        }
    }
}

#[inline(always)]
fn post(interface: u32) -> Option<Post> {
    // SAFETY: the value is copied at once, and the kernel frees none while a hook runs.
    unsafe { POSTS.get(interface).copied() }
}

/// A frame keeps its socket across a veth pair.
#[inline(always)]
fn is_from_inet_socket(skb: *mut __sk_buff) -> bool {
    let socket = field!(skb, __bindgen_anon_2.sk);
    !socket.is_null() && matches!(field!(socket, family), AF_INET | AF_INET6)
}

/// What follows the length in the IP header is padding, which no server would read.
#[inline(always)]
fn size_of_packet(skb: *mut __sk_buff, length_at: u32, uncounted: u32) -> u32 {
    let whole = field!(skb, len).saturating_sub(ETHERNET);
    let length = load(skb, ETHERNET + length_at).map_or(0, u16::from_be_bytes);
    if length == 0 || field!(skb, gso_size) != 0 {
        whole
    } else {
        whole.min(u32::from(length) + uncounted)
    }
}

/// A frame's IP packet, and the cgroup of the socket that sent it. [`Frame`] adds the rest.
pub(crate) struct Bytes {
    skb: *mut __sk_buff,
    size: u32,
}

impl Wire for Bytes {
    #[inline(always)]
    fn peer(&self) -> Endpoint {
        Endpoint::default()
    }

    #[inline(always)]
    fn local(&self) -> Endpoint {
        Endpoint::default()
    }

    #[inline(always)]
    fn state(&self) -> SocketState {
        SocketState::Open
    }

    #[inline(always)]
    fn cgroup(&self) -> CgroupId {
        // SAFETY: `skb` is the hook's context.
        CgroupId(unsafe { bpf_skb_cgroup_id(self.skb) })
    }

    #[inline(always)]
    fn agent(&self) -> Option<AccountId> {
        global::some_agent(global::agent_of_packet(self.skb))
    }

    #[inline(always)]
    fn size(&self) -> u32 {
        self.size
    }

    #[inline(always)]
    fn read<const N: usize>(&self, offset: u32) -> Option<[u8; N]> {
        load(self.skb, ETHERNET + offset)
    }
}

impl Conduits for Kernel {
    #[inline(always)]
    fn conduit(&self, tuple: &Tuple) -> Option<&mut Conduit> {
        // SAFETY: the kernel frees no value while a hook runs. Each direction has a lock, and the
        // few fields that both write are single words, for which either one's value is right.
        CONDUITS.get_ptr_mut(tuple).map(|conduit| unsafe { &mut *conduit })
    }

    #[inline(always)]
    fn open_conduit(&self, tuple: &Tuple) -> bool {
        BLANK.get(0).is_some_and(|blank| CONDUITS.insert(tuple, blank, BPF_NOEXIST.into()).is_ok())
    }

    #[inline(always)]
    fn close_conduit(&self, tuple: &Tuple) -> bool {
        CONDUITS.remove(tuple).is_ok()
    }

    #[inline(always)]
    fn expect_reply(&self, tuple: &Tuple, agent: AccountId) {
        let _ = EXPECTED.insert(tuple, agent, 0);
    }

    #[inline(always)]
    fn expected_by(&self, tuple: &Tuple) -> AccountId {
        // SAFETY: as in `post`.
        unsafe { EXPECTED.get(tuple).copied().unwrap_or_default() }
    }

    #[inline(always)]
    fn learn(&self, wire: &impl Wire, agent: AccountId, network: NetworkId, now: Nanos) {
        fence::learn(wire, agent, network, now);
    }
}
