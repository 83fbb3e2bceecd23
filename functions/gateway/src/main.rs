use std::process::ExitCode;

fn main() -> ExitCode {
    albireo_lambda::run(async {
        let gateway = albireo_gateway::build_gateway().await?;
        albireo_lambda::serve(async |request, _| Ok(albireo_gateway::handle_request(&gateway, request).await)).await
    })
}
