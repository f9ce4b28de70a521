//! Old names, until their callers have moved.

use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::*;

#[deprecated = "use Metrics"]
pub type Figures = Metrics;
#[deprecated = "use ShardMetrics"]
pub type ShardFigures = ShardMetrics;
#[deprecated = "use ShardState"]
pub type States = ShardState;

impl Node {
    #[deprecated = "use authenticator().authenticate"]
    pub async fn authenticate(&self, credentials: Credentials<'_>) -> Result<Identity> {
        self.authenticator().authenticate(credentials).await
    }
    #[deprecated = "use authenticator().prepare_for_login"]
    pub async fn prepare_for_login(&self) -> Result<()> {
        self.authenticator().prepare_for_login().await
    }
    #[deprecated = "use authenticator().requires_login"]
    pub fn requires_login(&self) -> bool {
        self.authenticator().requires_login()
    }
    #[deprecated = "use authenticator().challenge"]
    pub fn challenge(&self, user: &str) -> Challenge {
        self.authenticator().challenge(user)
    }
    #[deprecated = "use authenticator().check_proof"]
    pub fn check_proof(
        &self,
        challenge: Challenge,
        transcript: &[u8],
        proof: &[u8],
    ) -> Result<(Identity, [u8; 32])> {
        self.authenticator()
            .check_proof(challenge, transcript, proof)
    }
    #[deprecated = "use authenticator().record_failed_login"]
    pub fn note_failed_login(&self, origin: Origin, user: Option<&str>) {
        self.authenticator().record_failed_login(origin, user)
    }
    #[deprecated = "use authenticator().set_admin_password"]
    pub fn set_admin_password(&self, password: &str) -> Result<()> {
        self.authenticator().set_admin_password(password)
    }
    #[deprecated = "use authenticator().limit_offline_time"]
    pub fn limit_offline_time(&self, limit: Duration, data: &Path) -> Result<()> {
        self.authenticator().limit_offline_time(limit, data)
    }
    #[deprecated = "use monitor().count_error"]
    pub fn note_lost_commit(&self, error: &Error) {
        self.monitor().count_error(error)
    }
    #[deprecated = "use monitor().set_certificate_expiry"]
    pub fn set_certificate_expiry(&self, expiry: SystemTime) {
        self.monitor().set_certificate_expiry(expiry)
    }
    #[deprecated = "use transfers().import"]
    pub async fn import(&self, identity: &Identity, name: &str, replaces: bool) -> Result<Import> {
        self.transfers().import(identity, name, replaces).await
    }
    #[deprecated = "use transfers().export"]
    pub async fn export(&self, identity: &Identity, name: &str) -> Result<Export> {
        self.transfers().export(identity, name).await
    }
    #[deprecated = "use verifier().verify"]
    pub async fn verify(&self, identity: &Identity, repair: bool) -> Result<VerifyReport> {
        self.verifier().verify(identity, repair).await
    }
    #[deprecated = "use admin().change_cluster"]
    pub async fn change_cluster(
        &self,
        identity: &Identity,
        shard: u64,
        request: ClusterRequest,
    ) -> Result<bool> {
        self.admin().change_cluster(identity, shard, request).await
    }
    #[deprecated = "use status().check_health"]
    pub async fn check_health(&self) -> std::result::Result<(), String> {
        self.status().check_health().await
    }
    #[deprecated = "use status().cluster"]
    pub async fn cluster_status(&self) -> ClusterStatus {
        self.status().cluster().await
    }
    #[deprecated = "use status().cluster_for"]
    pub async fn status_for(&self, identity: &Identity) -> ClusterStatus {
        self.status().cluster_for(identity).await
    }
    #[deprecated = "use status().damage"]
    pub fn damage(&self, identity: &Identity) -> DamageReport {
        self.status().damage(identity)
    }
    #[deprecated = "use status().damaged_databases"]
    pub fn damaged_databases(&self) -> Vec<String> {
        self.status().damaged_databases()
    }
    #[deprecated = "use metrics().collect"]
    pub async fn figures(&self, identity: &Identity) -> Metrics {
        self.metrics().collect(identity).await
    }
    #[deprecated = "use catalog().database_count"]
    pub fn database_count(&self) -> usize {
        self.catalog().database_count()
    }
    #[deprecated = "use catalog().profile"]
    pub async fn profile(&self, identity: &Identity) -> Result<Profile> {
        self.catalog().profile(identity).await
    }
    #[deprecated = "use dolerite_node::check_admin_password"]
    pub fn check_admin_password(password: &str) -> Result<()> {
        check_admin_password(password)
    }
    #[deprecated = "use dolerite_node::recover_folder"]
    pub fn recover_folder(data: &Path, accepts_loss: bool) -> Result<dolerite_store::LogIndex> {
        recover_folder(data, accepts_loss)
    }
}
