//! TLS, HTTP/2, proxies and keys.

use std::io::Write;
use std::sync::Arc;

use tokio_rustls::rustls::ServerConfig;

use crate::support::mock::Mock;
use crate::support::{Engine, Ran, Sandbox};

/// Puts TLS in front of `backend`, with a certificate that an authority signed or that signed itself. Gives the
/// URL and the PEM to trust.
pub fn behind_tls(backend: &str, self_signed: bool) -> (String, String) {
    let names = || rcgen::CertificateParams::new(["localhost".to_owned()]).unwrap();
    let mut authority = names();
    authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    authority.distinguished_name.push(rcgen::DnType::CommonName, "test authority");
    let (authority_key, key) = (rcgen::KeyPair::generate().unwrap(), rcgen::KeyPair::generate().unwrap());
    let trusted = authority.self_signed(if self_signed { &key } else { &authority_key }).unwrap();
    let signed = names().signed_by(&key, &rcgen::Issuer::new(authority, authority_key)).unwrap();
    let chain = vec![if self_signed { &trusted } else { &signed }.der().clone()];
    #[allow(deprecated, reason = "the provider that the product uses")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, key.serialize_der().try_into().unwrap())
        .unwrap();
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];

    let (acceptor, backend) =
        (tokio_rustls::TlsAcceptor::from(Arc::new(config)), backend.replace("http://", ""));
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let url = format!("https://localhost:{}", listener.local_addr().unwrap().port());
    let relay = async move {
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        while let Ok((client, _)) = listener.accept().await {
            let (handshake, backend) = (acceptor.accept(client), backend.clone());
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(
                    &mut handshake.await?,
                    &mut tokio::net::TcpStream::connect(backend).await?,
                )
                .await
            });
        }
    };
    std::thread::spawn(|| {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(relay)
    });
    (url, trusted.pem())
}

#[test]
fn a_certificate_is_checked_unless_trusted_or_waived() {
    for self_signed in [false, true] {
        let (sandbox, (url, pem)) = (Sandbox::new(), behind_tls(&Mock::healthy().url, self_signed));
        sandbox.write("ca.pem", pem);
        let sweep = format!("sweep --url {url} -n 2");
        sandbox.run(&sweep).exits(3).says("--ca-cert");
        sandbox.run(&format!("{sweep} --ca-cert ca.pem")).exits(0).says("2/2");
        sandbox
            .run(&format!("{} --ca-cert ca.pem", sweep.replace("localhost", "127.0.0.1")))
            .exits(3)
            .says("[tls]");
        sandbox.run(&format!("{sweep} --insecure")).exits(0).says("2/2");
        Ran::from(sandbox.command(&sweep).env("SSL_CERT_FILE", "ca.pem").output().unwrap())
            .exits(if self_signed { 3 } else { 0 });
    }
}

#[test]
fn http2_is_spoken_on_request() {
    let (sandbox, engine) = (Sandbox::new(), Engine::start("--model builtin:tiny"));
    for url in [engine.url.clone(), behind_tls(&engine.url, true).0] {
        sandbox
            .run(&format!("sweep --url {url} --http2 --insecure -c 2 -n 4 --output-tokens 4"))
            .exits(0)
            .says("4/4");
    }
    // The mock knows HTTP/1.1 only.
    sandbox.run(&format!("sweep --url {} --http2 -n 1", Mock::healthy().url)).exits(3);
}

#[test]
fn a37_a_proxy_is_used_and_named_but_never_for_loopback() {
    let (sandbox, proxy, server) = (Sandbox::new(), Mock::healthy(), Mock::healthy());
    let sweep = |url: &str, out: &str| {
        let mut command = sandbox.command(&format!("sweep --url {url} -n 2 --out {out}"));
        let with_login = proxy.url.replace("://", "://me:proxy-pass@");
        Ran::from(
            command
                .envs([
                    ("HTTP_PROXY", &*with_login),
                    ("http_proxy", &with_login),
                    ("NO_PROXY", ""),
                    ("no_proxy", ""),
                ])
                .output()
                .unwrap(),
        )
    };
    sweep(&server.url, "direct").exits(0);
    assert_eq!((proxy.load().len(), server.load().len()), (0, 2));
    // A reserved name, which only the proxy ever sees.
    let ran = sweep("http://model.invalid", "proxied");
    ran.exits(0).says("through the proxy");
    assert!(
        proxy.load().iter().all(|request| request.head.contains("proxy-authorization"))
            && proxy.load().len() == 2
    );
    assert_eq!(sandbox.json("proxied/run.json")["plan"]["targets"][0]["proxy"], format!("{}/", proxy.url));
    assert!(!(ran.stderr + &sandbox.read("proxied/run.json")).contains("proxy-pass"));
}

#[test]
fn a36_keys_reach_the_server_and_no_output() {
    let echo = Mock::after_probes(|request, wire| {
        if request.number % 2 == 0 {
            wire.refuse(401, &format!("{} {}", request.head, request.body))
        } else {
            wire.answer(request)
        }
    });
    let with_login = format!("{}/v1?key=hush-query", echo.url.replace("://", "://me:hush-url@"));
    let sandbox = Sandbox::new();
    for (out, flags, sent) in [
        (
            "flag",
            format!("--url {} --api-key hush-flag -H 'X-Team: hush-header'", echo.url),
            "bearer hush-flag",
        ),
        (
            "environment",
            format!(r#"--url {} --extra-body '{{"user_token": "hush-body"}}'"#, echo.url),
            "bearer hush-environment",
        ),
        ("url", format!("--url '{with_login}'"), "key=hush-query"),
    ] {
        let mut command = sandbox.command(&format!("sweep {flags} -n 2 --input-tokens 1 --out {out}"));
        let ran = Ran::from(command.env("LLMBENCH_API_KEY", "hush-environment").output().unwrap());
        ran.exits(0).says("[redacted]");
        assert!(echo.load().last().unwrap().head.contains(sent), "{out}");
        let files = std::fs::read_dir(sandbox.path(out))
            .unwrap()
            .map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap());
        for text in files.chain([ran.stdout, ran.stderr]) {
            assert!(!text.contains("hush"), "{text}");
        }
    }
    for mistake in [
        "--apikey=hush-1",
        "-H 'Authorization Bearer hush-2'",
        "--url http://me:hush-3@h:port",
        "http://me:hush-4@h",
    ] {
        assert!(!sandbox.run(&format!("sweep {mistake}")).exits(2).stderr.contains("hush"), "{mistake}");
    }
    let locked = Mock::start(|_, wire| wire.refuse(401, "bad key hush-5"));
    sandbox
        .run(&format!("sweep --url {} --api-key hush-5", locked.url))
        .exits(3)
        .says("bad key [redacted]")
        .says("--api-key");
}

#[test]
fn a_gzip_stream_is_unpacked_and_one_that_is_cut_short_fails() {
    let mock = Mock::after_probes(|request, wire| {
        let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        let event =
            "data: {\"choices\":[{\"delta\":{\"content\":\" the\"},\"finish_reason\":\"length\"}]}\n\n";
        packer.write_all(event.repeat(3).as_bytes()).unwrap();
        let packed = packer.finish().unwrap();
        let packed = &packed[..packed.len() - 4 * (request.number % 2)];
        wire.send(&format!(
            "HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\ncontent-length: {}\r\n\r\n",
            packed.len()
        ));
        wire.0.write_all(packed).unwrap();
    });
    let run = Sandbox::new().measure(&format!("sweep --url {} -n 2 --output-tokens 3", mock.url));
    let step = &run["steps"][0];
    assert_eq!((&step["output_tokens"], &step["errors"]["truncated"]), (&3.into(), &1.into()));
    assert!(mock.load()[0].head.contains("accept-encoding: gzip"));
}

#[test]
fn a_request_has_the_usual_headers_and_the_urls_login() {
    let mock = Mock::healthy();
    let host = mock.url.replace("http://", "");
    Sandbox::new()
        .measure(&format!("sweep --url http://me:p%40ss@{host} -n 1 -H 'Accept: text/event-stream'"));
    let head = &mock.load()[0].head;
    let login = "authorization: basic bwu6cebzcw==";
    for line in ["post /v1/chat/completions ", &format!("host: {host}\r"), "user-agent: llmbench/", login] {
        assert!(head.contains(line), "no {line:?} in {head}");
    }
    assert!(head.contains("accept: text/event-stream") && !head.contains("*/*"));
}
