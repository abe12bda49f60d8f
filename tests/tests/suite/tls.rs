//! `rediss://`, with a private CA and client certificates.

use mtc_runtime::{Builder, Cache};
use mtc_tests::{Mode, Redis, Rig, until};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::access::work_together;

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "test authority");
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// A certificate and its key.
    fn issue(&self, name: &str) -> (String, String) {
        let key = KeyPair::generate().unwrap();
        let certificate =
            CertificateParams::new([name.to_owned()]).unwrap().signed_by(&key, &self.0);
        (certificate.unwrap().pem(), key.serialize_pem())
    }

    fn server(&self, name: &str) -> Redis {
        Redis::start_with_tls(self.files(name), "")
    }

    fn files(&self, name: &str) -> tempfile::TempDir {
        let (folder, (certificate, key)) = (tempfile::tempdir().unwrap(), self.issue(name));
        for (file, pem) in
            [("ca.pem", self.0.pem()), ("server.pem", certificate), ("server.key", key)]
        {
            std::fs::write(folder.path().join(file), pem).unwrap();
        }
        folder
    }
}

fn builder(redis: &Redis) -> Builder {
    Rig::patient(Cache::builder("test")).redis(format!("rediss://127.0.0.1:{}", redis.port))
}

#[tokio::test]
async fn nodes_work_together_with_a_private_ca_and_client_certificates() {
    let (rig, authority) = (Rig::racing(Mode::L1Only).await, Authority::new());
    let (redis, (certificate, key)) = (authority.server("127.0.0.1"), authority.issue("client"));
    // As a file that was saved on Windows, or exported with notes.
    let noted = format!("subject=test authority\n{}", authority.0.pem()).replace('\n', "\r\n");
    let node =
        |ca| builder(&redis).redis_ca(ca).redis_certificate(certificate.clone(), key.clone());
    work_together(&rig, node(authority.0.pem()), node(noted)).await;
}

/// The second primary has no slots, and so no entry in `CLUSTER SLOTS` that would give its name.
#[tokio::test]
async fn a_cluster_is_reached_by_the_names_in_its_certificates() {
    let (rig, authority) = (Rig::racing(Mode::L1Only).await, Authority::new());
    let options = "--cluster-enabled yes --tls-cluster yes --cluster-announce-hostname localhost \
                   --cluster-preferred-endpoint-type hostname";
    let [owner, spare] =
        [(); 2].map(|()| Redis::start_with_tls(authority.files("localhost"), options));
    owner.run("CLUSTER ADDSLOTSRANGE 0 16383");
    owner.run(&format!("CLUSTER MEET 127.0.0.1 {} {}", spare.port, spare.bus_port));
    let ready = |server: &Redis| {
        server.ask::<String>("CLUSTER INFO").contains("cluster_state:ok")
            && server.ask::<String>("CLUSTER NODES").matches(",localhost").count() == 2
    };
    until("the Cluster", || ready(&owner) && ready(&spare)).await;
    let (seed, (certificate, key)) =
        (format!("rediss://localhost:{}", owner.port), authority.issue("client"));
    let node = || {
        let builder = Rig::patient(Cache::builder("test")).redis_cluster([&seed]);
        builder.redis_ca(authority.0.pem()).redis_certificate(certificate.clone(), key.clone())
    };
    work_together(&rig, node(), node()).await;
}

#[tokio::test]
async fn a_primary_is_found_through_sentinels_that_take_only_tls() {
    let (rig, authority) = (Rig::racing(Mode::L1Only).await, Authority::new());
    let (primary, files) = (authority.server("127.0.0.1"), authority.files("127.0.0.1"));
    let settings =
        format!("tls-replication yes\nsentinel monitor main 127.0.0.1 {} 1", primary.port);
    std::fs::write(files.path().join("sentinel.conf"), settings).unwrap();
    let sentinel = Redis::start_with_tls(files, "sentinel.conf --sentinel");
    let (seed, (certificate, key)) =
        (format!("rediss://127.0.0.1:{}", sentinel.port), authority.issue("client"));
    let node = || {
        let builder = Rig::patient(Cache::builder("test")).redis_sentinel([&seed], "main");
        builder.redis_ca(authority.0.pem()).redis_certificate(certificate.clone(), key.clone())
    };
    work_together(&rig, node(), node()).await;
}

#[tokio::test]
async fn what_cannot_work_is_refused_with_its_cause() {
    let (authority, stranger) = (Authority::new(), Authority::new());
    let (redis, misnamed) = (authority.server("127.0.0.1"), authority.server("elsewhere.invalid"));
    let (certificate, key) = authority.issue("client");
    let trusting = || builder(&redis).redis_ca(authority.0.pem());
    for (builder, cause) in [
        (builder(&redis), "invalid peer certificate"),
        (builder(&redis).redis_ca(stranger.0.pem()), "invalid peer certificate"),
        (builder(&misnamed).redis_ca(authority.0.pem()), "not valid for name"),
        (builder(&redis).redis_ca("/etc/ssl/ca.pem"), "not its path"),
        (
            trusting().redis_certificate(key.clone(), certificate.clone()),
            "holds no PEM certificate",
        ),
        (trusting().redis_certificate(certificate, "hunter2"), "not valid PEM"),
        (trusting().redis(redis.url()), "has to start with rediss://"),
    ] {
        let error = builder.build().await.map(drop).expect_err(cause).to_string();
        assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
    }
    // The server hangs up, which may or may not leave time to read its alert.
    assert!(!trusting().build().await.is_ok_and(|cache| cache.health().l2_up));
}
