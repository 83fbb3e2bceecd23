//! The faults that a scenario can inject.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// SIGKILL of the server or the functions, followed by a restart.
    Kill,
    /// A graceful shutdown, followed by a restart.
    Stop,
    Disconnect,
    Stall,
    /// Open connections stay open but never forward data again.
    Blackhole,
    /// The store commits, and its reply is lost.
    LostReply,
    /// The store commits, and the sink is killed while it waits for the reply.
    KillAfterCommit,
    StoreRestart,
    /// SIGKILL of the store, followed by a restart.
    StoreCrash,
    DropTable,
    DropNamespace,
    /// The sink's password, token or permissions are revoked and later restored.
    RevokeAccess,
}
